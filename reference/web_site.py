"""A folder outside the checkout with the packed package installed, served on the loopback to headless Chromium."""

from __future__ import annotations

import gzip
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from filelock import FileLock
from playwright.sync_api import Browser, Page, sync_playwright

ROOT = Path(__file__).resolve().parent.parent
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]

# Counts what any script of the page takes, from outside it.
METER = """
const [sizes, heaps] = [new Map(), []];
globalThis.meter = {
  gpu: 0,
  gpuPeak: 0,
  wasm: () => heaps.reduce((total, heap) => total + (heap.deref()?.buffer.byteLength ?? 0), 0),
};
const after = (owner, name, note) => {
  const own = owner[name];
  owner[name] = function (...given) {
    const result = own.apply(this, given);
    note(result, this, ...given);
    return result;
  };
};
after(GPUDevice.prototype, "createBuffer", (buffer) => {
  sizes.set(buffer, buffer.size);
  meter.gpuPeak = Math.max(meter.gpuPeak, (meter.gpu += buffer.size));
});
after(GPUBuffer.prototype, "destroy", (_, buffer) => {
  meter.gpu -= sizes.get(buffer) ?? 0;
  sizes.delete(buffer);
});
for (const name of ["instantiate", "instantiateStreaming"]) {
  after(WebAssembly, name, async (pending, _, __, imports) => {
    const result = await pending.catch(() => ({ exports: {} }));
    const parts = [(result.instance ?? result).exports, ...Object.values(imports)].flatMap(Object.values);
    for (const heap of new Set(parts)) if (heap instanceof WebAssembly.Memory) heaps.push(new WeakRef(heap));
  });
}
"""


def npm_install(folder: Path, *packages: object) -> None:
    quietly = ["--no-audit", "--no-fund", "--loglevel=error"]
    subprocess.run(["npm", "install", *quietly, "--prefix", folder, *map(str, packages)], check=True, stdout=2)


def install(folder: Path) -> None:
    """Builds the package, and installs it beside an empty page that knows its name."""
    (ROOT / "target").mkdir(exist_ok=True)
    with FileLock(ROOT / "target" / "web.lock"):
        packed = subprocess.run([ROOT / "scripts" / "web"], check=True, stdout=subprocess.PIPE, text=True).stdout
        npm_install(folder, shutil.copy(packed.strip(), folder))
    names = '{ "imports": { "tenure": "/node_modules/tenure/tenure.js" } }'
    page = f'<!doctype html><link rel="icon" href="data:,"><script type="importmap">{names}</script>'
    (folder / "index.html").write_text(page)


def gzipped_bytes(files: list[Path]) -> int:
    """Each on its own, at gzip's default level."""
    return sum(len(gzip.compress(file.read_bytes(), 6)) for file in files)


class Files(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *arguments: Any) -> None:
        pass


@contextmanager
def served(folder: Path, handler: type[Files] = Files) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def chromium(flags: list[str] = WEBGPU) -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET + flags)


def heap_bytes(page: Page) -> int:
    """The wasm heaps of a page with the `METER`, and JavaScript's objects and arrays after a collection."""
    session = page.context.new_cdp_session(page)
    session.send("HeapProfiler.collectGarbage")
    usage = session.send("Runtime.getHeapUsage")
    session.detach()
    return int(page.evaluate("meter.wasm()") + usage["usedSize"] + usage["backingStorageSize"])


def greatest_heap_bytes(page: Page, work: str) -> int:
    """Samples the heap until the promise of this script is settled."""
    page.evaluate(f"() => {{ globalThis.isDone = false; globalThis.work = {work}.finally(() => (isDone = true)); }}")
    greatest, pause_ms = 0, 5.0
    while not page.evaluate("isDone"):
        greatest = max(greatest, heap_bytes(page))
        # Files are read early, and what follows is slow.
        page.wait_for_timeout(pause_ms := 1.1 * pause_ms)
    page.evaluate("work.then(() => {})")
    return max(greatest, heap_bytes(page))
