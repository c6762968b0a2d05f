import pytest
import torch
import web_site
from web_pages import Site


@pytest.fixture
def browser():
    with web_site.chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def viewer():
    """A browser for pages that need no GPU. It draws them faster than through a software one."""
    with web_site.chromium(["--disable-gpu"]) as browser:
        yield browser


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The npm package, installed outside the checkout and served."""
    with Site.of(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def page(browser, site):
    """An empty page of the site. Nothing may reach its console."""
    with site.page(browser) as page:
        yield page


@pytest.fixture
def traces(monkeypatch):
    """Gains an item for each time that torch exports."""
    counted, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: (counted.append(1), export(*args, **kwargs))[1])
    return counted


@pytest.fixture
def moved(monkeypatch):
    """Gains the name of each tensor that is handed to a program or read from it."""
    from tenure import _native

    names, native = [], _native.Runner

    class Counting:
        def __init__(self, *arguments):
            self.runner = native(*arguments)

        def __getattr__(self, name):
            return getattr(self.runner, name)

        def write(self, values):
            names.extend(name for name, _ in values)
            self.runner.write(values)

        def read(self, name):
            names.append(name)
            return self.runner.read(name)

    monkeypatch.setattr(_native, "Runner", Counting)
    return names
