"""The command, installed with cargo and run outside the checkout."""

import json
import shutil
import subprocess
import tarfile

import pytest
from harness import ROOT, execute


def cargo(*arguments):
    subprocess.run(["cargo", *map(str, arguments)], check=True)


def packages(folder, target):
    """Unpacks what would be published, and lets its crates stand in for the registry's."""
    cargo("package", "--workspace", "--allow-dirty", "--manifest-path", ROOT / "Cargo.toml")
    for crate in (target / "package").glob("*.crate"):
        with tarfile.open(crate) as archive:
            archive.extractall(folder, filter="data")
    crates = {path.name.rpartition("-")[0]: path for path in folder.glob("tenure-*")}
    parts = [f"tenure-{part}" for part in ("compiler", "core", "data", "graph", "models", "onnx", "runtime", "shaders")]
    return ["--path", crates["tenure"], *(f"--config=patch.crates-io.{it}.path='{crates[it]}'" for it in parts)]


def git_url(folder, _):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    return ["--locked", "--git", (folder / "clone").as_uri(), "tenure"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A new one, since cargo takes a packaged version never to change, and would use an earlier run's."""
    return tmp_path_factory.mktemp("target")


@pytest.mark.slow
@pytest.mark.parametrize("source", [packages, git_url])
def test_it_installs_and_classifies_a_photo(source, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CARGO_TARGET_DIR", str(target))
    # This tests what the packages hold, and optimising them would take most of the time.
    monkeypatch.setenv("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
    monkeypatch.setenv("CARGO_PROFILE_DEV_DEBUG", "false")
    cargo("install", "--debug", "--root", "installed", *source(tmp_path, target))
    shutil.copy(ROOT / "photos" / "cat.jpg", tmp_path)
    result = execute("installed/bin/tenure", "run", "resnet18", "cat.jpg", "--json")
    assert json.loads(result.stdout)["predictions"]["cat.jpg"][0]["label"] == "Egyptian cat", result.stderr
