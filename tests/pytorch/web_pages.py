"""What the tests of the npm package share: its site, and arrays on their way to a page and back."""

import itertools
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import onnx.numpy_helper
import torch
import web_site
from harness import TINY, tenure
from torch import nn

HELPERS = """
globalThis.tensor = ({ kind, values, shape }) => ({
  data: globalThis[kind].from(values, kind.startsWith("Big") ? BigInt : Number),
  shape,
});
globalThis.tensors = (all) => Object.fromEntries(Object.entries(all).map(([name, one]) => [name, tensor(one)]));
globalThis.plain = ({ data, shape, dtype }) => ({ values: Array.from(data, Number), shape, dtype });
globalThis.ones = (...shape) => ({ data: new Float32Array(shape.reduce((a, b) => a * b, 1)).fill(1), shape });
globalThis.failure = async (promise) => {
  const error = await promise.then(() => null, (error) => error);
  if (!(error instanceof (await import("tenure")).TenureError)) throw new Error(`no TenureError but ${error}`);
  return `${error.code}: ${error.message}`;
};
"""
KINDS = {"float32": "Float32Array", "int64": "BigInt64Array", "int32": "Int32Array", "bool": "Uint8Array"}
DTYPES = {"f32": "float32", "i64": "int64", "i32": "int32", "bool": "bool"}


class Files(web_site.Files):
    """`?held` stops halfway until `resume` is set, and `?broken` ends there."""

    resume = threading.Event()

    def copyfile(self, source, destination):
        query, content = urlparse(self.path).query, source.read()
        try:
            destination.write(content[: len(content) // 2])
            if query == "held":
                self.resume.wait(60)
            if query != "broken":
                destination.write(content[len(content) // 2 :])
        except ConnectionError:
            pass


@dataclass
class Site:
    folder: Path
    url: str
    numbers = itertools.count()

    @staticmethod
    @contextmanager
    def of(folder):
        web_site.install(folder)
        (folder / "tiny").symlink_to(TINY)
        with web_site.served(folder, Files) as url:
            yield Site(folder, url)

    @contextmanager
    def page(self, browser, path="/", is_quiet=True, **options):
        page, faults = browser.new_page(**options), []
        if is_quiet:
            page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.add_init_script(f"if (globalThis.GPUDevice) {{ {web_site.METER} }} {HELPERS}")
        page.goto(self.url + path)
        if path == "/":
            page.evaluate("async () => { Object.assign(globalThis, await import('tenure')); }")
        yield page
        assert not faults, faults

    def compile(self, model, *options):
        """Gives the artifact's address, and the command's report."""
        name = f"{next(self.numbers)}.tenure"
        return f"/{name}", tenure("compile", model, *options, "-o", self.folder / name)

    def exported(self, name, module, example, **options):
        path = self.folder / f"{name}.onnx"
        torch.onnx.export(module.eval(), example, path, output_names=["output"], verbose=False, **options)
        return path


def sent(array):
    array = np.asarray(array)
    return {"kind": KINDS[array.dtype.name], "values": (array.ravel() + 0).tolist(), "shape": list(array.shape)}


def received(tensor):
    return np.array(tensor["values"]).astype(DTYPES[tensor["dtype"]]).reshape(tensor["shape"])


def load(page, url):
    """Into the page's `model`. It gives the model's fields."""
    return page.evaluate("async (url) => ({ ...(globalThis.model = await load(url)) })", url)


def run(page, **inputs):
    script = "async (all) => Object.entries(await model.run(tensors(all))).map(([name, one]) => [name, plain(one)])"
    outputs = page.evaluate(script, {name: sent(array) for name, array in inputs.items()})
    return {name: received(tensor) for name, tensor in outputs}


def state(page, name):
    return received(page.evaluate("async (name) => plain(await model.readState(name))", name))


class Tiny(nn.Module):
    """tests/data/tiny/model.onnx."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(4, 10)
        stored = onnx.load(TINY / "model.onnx").graph.initializer
        self.load_state_dict({it.name: torch.tensor(onnx.numpy_helper.to_array(it)) for it in stored})

    def forward(self, x):
        return self.fc(self.conv(x).tanh().mean((2, 3)))
