"""What goes wrong in a page rejects with a typed error that names the way out."""

import json
import zlib

import numpy as np
import pytest
import tenure
import torch
import web_site
from harness import TINY, relative_error
from playwright.sync_api import expect
from torch import nn
from web_pages import Tiny, load, run

STORED = (TINY / "artifact_v1.tenure").read_bytes()
URL = "/tiny/artifact_v1.tenure"


def refusal(page, content):
    return page.evaluate("(bytes) => failure(load(Uint8Array.from(bytes)))", list(content))


def rewritten(old, new):
    """Under a right checksum."""
    assert old in STORED and len(old) == len(new)
    content = STORED[:-4].replace(old, new)
    return content + zlib.crc32(content).to_bytes(4, "little")


def test_without_webgpu(browser, site):
    with site.page(browser) as page:
        page.evaluate("delete Navigator.prototype.gpu")
        assert page.evaluate(f"failure(load('{URL}'))").startswith("no-webgpu: this browser has no WebGPU; use")


def test_without_a_gpu(site):
    with web_site.chromium(["--disable-gpu"]) as browser:
        page = browser.new_page()
        page.goto(site.url)
        error = page.evaluate(f"import('tenure').then(({{ load }}) => load('{URL}')).catch((e) => [e.code, e.message])")
    assert error[0] == "no-webgpu" and "hardware acceleration" in error[1]


def test_a_file_that_is_cut_or_altered_anywhere_is_damaged_and_leaves_no_memory(page):
    script = """async (url) => {
      const device = await (await navigator.gpu.requestAdapter()).requestDevice();
      const [whole, errors] = [new Uint8Array(await (await fetch(url)).arrayBuffer()), new Set()];
      const places = Array.from({ length: 40 }, (_, step) => 12 + Math.floor((step * (whole.length - 13)) / 39));
      for (const place of [15, 19, whole.length - 5, ...places]) {
        errors.add(await failure(load(whole.subarray(0, place), { device })));
        errors.add(await failure(load(whole.with(place, whole[place] ^ 1), { device })));
      }
      errors.add(await failure(load(new Blob([whole, "\\n"]), { device })));
      return [...errors];
    }"""
    (error,) = page.evaluate(script, URL)
    assert error.startswith("damaged-file: cannot load the model: it is cut short or altered") and "again" in error
    assert page.evaluate("meter.gpu") == 0 < page.evaluate("meter.gpuPeak")


def test_other_files_are_named(page):
    newer = refusal(page, STORED[:8] + b"\x63" + STORED[9:])
    assert newer.startswith("newer-file: ") and "version 99" in newer and "upgrade" in newer
    for content, words in [((TINY / "model.onnx").read_bytes(), "an ONNX model"), (b"", "empty")]:
        assert refusal(page, content).startswith("wrong-file: ") and words in refusal(page, content)
    assert "it is a web page" in page.evaluate("failure(load('/index.html'))")
    assert "invalid plan" in refusal(page, rewritten(b'"reads":[0', b'"reads":[9'))
    assert refusal(page, rewritten(b"@compute", b"@commute")).startswith("internal: the driver refused")
    assert page.evaluate("failure(load(7))").startswith("input: cannot load a model from 7; give a URL")


def test_a_failed_download_names_its_address(page):
    assert page.evaluate("failure(load('/absent.tenure'))").startswith(
        "download: cannot download the model from /absent.tenure: the server answered 404"
    )
    assert page.evaluate(f"failure(load('{URL}?broken'))").startswith("download: the model's download broke off")
    used = f"fetch('{URL}').then(async (it) => (await it.blob(), failure(load(it))))"
    assert "read already" in page.evaluate(used)


@pytest.mark.parametrize(("allowed", "outcome"), [("'wasm-unsafe-eval'", "loaded"), ("", "allow 'wasm-unsafe-eval'")])
def test_a_content_security_policy_need_only_allow_wasm(allowed, outcome, browser, site):
    policy = f"""<meta http-equiv="Content-Security-Policy" content="default-src 'self' {allowed}">"""
    (site.folder / "strict.html").write_text(policy + '<script type="module" src="strict.js"></script>')
    (site.folder / "strict.js").write_text(f"""
      import {{ load }} from "./node_modules/tenure/tenure.js";
      document.body.textContent = await load("{URL}").then(() => "loaded", (error) => error.message);""")
    page = browser.new_page()
    page.goto(site.url + "/strict.html")
    expect(page.locator("body")).to_contain_text(outcome, timeout=60_000)


def test_an_artifact_for_another_device_says_how_to_compile(page, site):
    target = json.loads((TINY / "target_v2.json").read_text())
    target["limits"]["subgroup_size"] = 8
    (site.folder / "target.json").write_text(json.dumps(target))
    url, _ = site.compile(TINY / "model.onnx", "--shape", "1x3x4x4", "--target", site.folder / "target.json")
    error = page.evaluate(f"failure(load('{url}'))")
    assert error.startswith("unsupported: the browser's GPU lacks subgroups")
    assert error.endswith("try compiling it again with --target portable")


def test_a_wrong_input_is_named_and_the_model_goes_on(page):
    load(page, URL)
    cases = {
        "model.run()": "the input `input` (f32[2x3x4x4]) was not given",
        "model.run(ones(2, 3, 4, 4))": 'give { "input": { data, shape } }',
        "model.run({ x: ones(2, 3, 4, 4) })": "no input named `x`; it has `input`",
        "model.run({ input: ones(2, 4, 4, 3) })": "channels-last",
        "model.run({ input: ones(0, 3, 4, 4) })": "but it is f32[0x3x4x4]",
        "model.run({ input: new Float32Array(96) })": "must be { data, shape }",
        "model.run({ input: { data: [1], shape: [1] } })": "typed array",
        "model.run({ input: { data: new Float32Array(96) } })": "needs a shape",
        "model.run({ input: { data: new Float32Array(96), shape: [-2, -48] } })": "needs a shape",
        "model.run({ input: { data: new Float32Array(95), shape: [2, 3, 4, 4] } })": "has 95 elements, but",
        "model.run({ input: { data: new Uint8ClampedArray(96), shape: [2, 3, 4, 4] } })": "convert it to f32",
        "model.run({ input: { data: new Float32Array(), shape: [0, 2 ** 30, 2 ** 30] } })": "above the limit",
        "model.run({ input: ones(2, 3, 4, 4) }, { outputs: ['y'] })": "no output named `y`; it has `output`",
        "model.readState('fc.bias')": "no state named `fc.bias`; it has none",
        "model.prepare(new Blob())": "compile it again with --resize",
        f"load('{URL}', {{ device: navigator.gpu }})": "give what requestDevice() resolves to",
    }
    for call, words in cases.items():
        error = page.evaluate(f"failure({call})")
        assert error.startswith("input: ") and words in error, call
    x = torch.randn(2, 3, 4, 4)
    assert relative_error(run(page, input=x)["output"], Tiny()(x).detach()) < 1e-4


def test_an_overflow_of_halves_is_refused(page, site):
    module = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    tenure.compile(module, torch.ones(4, 8), precision="f16", target="portable").save(site.folder / "halves.tenure")
    load(page, "/halves.tenure")
    error = page.evaluate("failure(model.run({ input: { data: new Float32Array(32).fill(1e7), shape: [4, 8] } }))")
    assert error.startswith("overflow: ") and error.endswith("--precision f32")


@pytest.mark.parametrize("moment", ["before a run", "within a run", "within the loading"])
def test_a_destroyed_device_is_lost(moment, page):
    script = """async ([url, moment]) => {
      const device = await (await navigator.gpu.requestAdapter()).requestDevice();
      if (moment === "within the loading") return [await failure(load(url, { device, onProgress: () => device.destroy() }))];
      const model = await load(url, { device });
      if (moment === "before a run") device.destroy();
      else setTimeout(() => device.destroy(), 5);
      return Promise.all([2000, 2].map((batch) => failure(model.run({ input: ones(batch, 3, 4, 4) }))));
    }"""
    for error in page.evaluate(script, [URL, moment]):
        assert error.startswith("device-lost: ") and "load the model again" in error


def test_after_the_gpu_process_has_crashed_a_new_load_works(browser, site):
    x, again = torch.randn(2, 3, 4, 4), "async () => { for (;;) await model.run({ input: ones(2, 3, 4, 4) }); }"
    with site.page(browser, is_quiet=False) as page:
        load(page, URL)
        browser.new_browser_cdp_session().send("Browser.crashGpuProcess")
        assert page.evaluate(f"failure(({again})())").startswith("device-lost: ")
        load(page, URL)
        assert relative_error(run(page, input=x)["output"], Tiny()(x).detach()) < 1e-4


def test_a_gpu_without_memory_suggests_a_budget(page):
    # SwiftShader would take the machine's memory first, so the device's answer is changed.
    page.evaluate("""() => {
      const [filters, { createBuffer, pushErrorScope, popErrorScope }] = [[], GPUDevice.prototype];
      let hasFailed = false;
      Object.assign(GPUDevice.prototype, {
        createBuffer(wanted) {
          hasFailed ||= wanted.label === "Arena";
          return createBuffer.call(this, wanted.label === "Arena" ? { ...wanted, usage: 0 } : wanted);
        },
        pushErrorScope(filter) {
          filters.push(filter);
          pushErrorScope.call(this, filter);
        },
        popErrorScope() {
          const [real, isMemory] = [popErrorScope.call(this), filters.pop() === "out-of-memory"];
          return isMemory && hasFailed ? Promise.resolve(new GPUOutOfMemoryError("")) : real;
        },
      });
    }""")
    error = page.evaluate(f"failure(load('{URL}'))")
    assert error.startswith("out-of-memory: the browser's GPU is out of memory: the plan needs") and "--budget" in error
    assert page.evaluate("meter.gpu") == 0


def test_a_page_without_memory_says_so(site):
    module = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6)))
    tenure.compile(module, torch.ones(1, 1024), budget="10MiB", target="portable").save(site.folder / "streamed.tenure")
    sixteen_mib = "--js-flags=--wasm-max-mem-pages=256"
    with web_site.chromium([*web_site.WEBGPU, sixteen_mib]) as browser, site.page(browser) as page:
        error = page.evaluate("failure(load('/streamed.tenure'))")
        assert error.startswith("out-of-memory: the host has no room") and "a larger budget" in error

        load(page, URL)
        calls = "Promise.all([100_000, 2].map((batch) => failure(model.run({ input: ones(batch, 3, 4, 4) }))))"
        for error in page.evaluate(calls):
            assert error.startswith("out-of-memory: ") and "smaller batch" in error
        assert page.evaluate("meter.gpu") == 0
        load(page, URL)
        assert np.isfinite(run(page, input=torch.ones(2, 3, 4, 4))["output"]).all()
