"""Finds the GPU on a machine that may lack a Vulkan loader, and puts the meter between Tenure and its driver."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commands import KIT, Failed, Result, Settings, Shell, Skipped

# The loader searches the first three. Containers that mount NVIDIA's driver have it in the last.
DRIVER_FOLDERS = ["/etc", "/usr/local/share", "/usr/share", "/usr/local/nvidia/share"]
DRIVER_VARIABLES = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"]

Adapter = dict[str, Any]


def driver_files() -> list[Path]:
    """Those that the user has selected, or else all."""
    selected = next(filter(None, map(os.environ.get, DRIVER_VARIABLES)), None)
    places = map(Path, selected.split(":")) if selected else (Path(it, "vulkan/icd.d") for it in DRIVER_FOLDERS)
    return [file.absolute() for it in places for file in ([it] if it.is_file() else sorted(it.glob("*.json")))]


def selecting(files: list[Path]) -> Settings:
    return dict.fromkeys(DRIVER_VARIABLES, ":".join(map(str, files)))


def ways_to_a_driver() -> Iterator[Settings]:
    """The machine as it is, and then with more and more help."""
    yield {}
    libraries = {"LD_LIBRARY_PATH": ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(KIT / "lib")]))}
    yield libraries
    vendors = ":".join(f"{folder}/glvnd/egl_vendor.d" for folder in DRIVER_FOLDERS)
    yield {**libraries, **selecting(driver_files()), "__EGL_VENDOR_LIBRARY_DIRS": vendors}


def choose_adapter(shell: Shell) -> tuple[Adapter, Settings]:
    """A GPU before a software driver, Vulkan before OpenGL, and among equals the one that needs the least help."""
    found, results = [], []
    for settings in ways_to_a_driver():
        results.append(shell.tenure("devices", settings=settings))
        found += [(adapter, settings) for adapter in adapters(results[-1])[:1]]
        if any(drawbacks(adapter) == (False, False) for adapter, _ in found):
            break
    if not found:
        raise Failed(f"no adapter was found; install the GPU's Vulkan driver\n{results[-1]}")
    return min(found, key=lambda it: drawbacks(it[0]))


def drawbacks(adapter: Adapter) -> tuple[bool, bool]:
    return adapter["software"], adapter["backend"] != "vulkan"


def adapters(result: Result) -> list[Adapter]:
    return result.json()["devices"] if result.status == 0 else []


@dataclass(frozen=True)
class Meter:
    """`reference/gpu-meter`, built ahead: a Vulkan driver that forwards to the real one, and fails on request."""

    shell: Shell
    settings: Settings

    @classmethod
    def around(cls, adapter: Adapter, shell: Shell) -> Meter:
        shim = shell.scratch / "meter.json"
        for file in driver_files():
            manifest = json.loads(file.read_text())
            driver = manifest["ICD"]["library_path"]
            manifest["ICD"]["library_path"] = str(KIT / "meter.so")
            shim.write_text(json.dumps(manifest))
            settings = {
                **selecting([shim]),
                "WGPU_BACKEND": "vulkan",
                "GPU_METER_DRIVER": str(file.parent / driver) if "/" in driver else driver,
                "GPU_METER_REPORT": str(shell.scratch / "counts.json"),
            }
            if adapters(shell.tenure("devices", settings=settings))[:1] == [adapter]:
                return cls(shell, settings)
        raise Skipped("faults are injected into a Vulkan driver, and none gave this adapter through the meter")

    def tenure(self, *arguments: object, **faults: int) -> Result:
        asked = {f"GPU_METER_{name.upper()}": str(value) for name, value in faults.items()}
        return self.shell.tenure(*arguments, settings=self.settings | asked)

    def submissions(self, *arguments: object) -> int:
        self.tenure(*arguments).json()
        return json.loads(Path(self.settings["GPU_METER_REPORT"]).read_text())["submissions"]
