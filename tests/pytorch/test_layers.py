"""The rules of docs/architecture.md on what may use what, checked on the source."""

import graphlib
import re

import pytest
import tomllib
from harness import ROOT

MAY_USE = {
    "core": [],
    "graph": ["core"],
    "shaders": ["core"],
    "runtime": ["core"],
    "data": ["core"],
    "onnx": ["core", "graph"],
    "models": ["core", "graph"],
    "compiler": ["core", "graph", "onnx", "shaders"],
}
SOURCES = [ROOT / "src", *(ROOT / crate / "src" for crate in MAY_USE)]


def code_of(file):
    """Without its comments and its tests."""
    return re.sub(r"(?m)^\s*//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])


def first_names(tree):
    """Of `a::b` or `{a::{b, c}, d}`: `a`, and `d`."""
    flat = re.sub(r"::\{[^{}]*\}", "", tree)
    return [path.strip().split("::")[0] for path in flat.strip("{}").split(",") if path.strip()]


def uses_between_modules(source):
    modules = {path.stem for path in source.iterdir()} - {"lib", "main"}
    home = {module: module for module in modules}
    for module, tree in re.findall(r"pub use (\w+)::([^;]+);", code_of(source / "lib.rs")):
        home |= dict.fromkeys(first_names(tree), module) if module in modules else {}
    uses = {module: set() for module in modules}
    for file in source.rglob("*.rs"):
        own = file.relative_to(source).parts[0].removesuffix(".rs")
        for tree in re.findall(r"\bcrate::(\{[^;]+\}|\w+)", code_of(file)) if own in modules else []:
            uses[own] |= {home[name] for name in first_names(tree) if name in home} - {own}
    return uses


@pytest.mark.parametrize("crate", MAY_USE)
def test_a_crate_uses_only_those_below_it(crate):
    dependencies = tomllib.loads((ROOT / crate / "Cargo.toml").read_text())["dependencies"]
    assert {name.removeprefix("tenure-") for name in dependencies if name.startswith("tenure")} <= {*MAY_USE[crate]}
    assert ("wgpu" in dependencies) == (crate == "runtime")


def test_the_wasm_module_links_no_compiler():
    (target,) = tomllib.loads((ROOT / "web" / "Cargo.toml").read_text())["target"].values()
    assert {name for name in target["dependencies"] if name.startswith("tenure")} == {"tenure-core", "tenure-runtime"}


@pytest.mark.parametrize("crate", [".", "compiler", "core", "data", "graph", "models", "runtime"])
def test_the_folders_of_a_crate_form_no_circle(crate):
    uses = uses_between_modules(ROOT / crate / "src")
    assert any(uses.values())
    graphlib.TopologicalSorter(uses).prepare()


def test_only_the_command_names_its_options_or_prints():
    files = [file for source in SOURCES for file in source.rglob("*.rs") if "cli" not in file.parts]
    assert len(files) > 100
    assert [file for file in files if re.search(r"[ `\"(]--[a-z]{2}", code_of(file))] == []
    assert [file.name for file in files if "println!" in code_of(file)] == ["monitor.rs"]
