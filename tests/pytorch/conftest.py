import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]


@pytest.fixture
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET + WEBGPU)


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
