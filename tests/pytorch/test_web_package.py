"""The npm package among a page's other code: bundlers, workers, a shared device, overlapping calls."""

import pytest
import tenure
import torch
import web_site
from harness import MIB, execute, relative_error
from torch import nn
from web_pages import Files, Tiny, load, sent

URL = "/tiny/artifact_v1.tenure"
TOOLS = ["typescript@7.1.2", "vite@8.3.4", "esbuild@0.28.2"]
PROGRAM = f"""import {{ load, TenureError, type Model }} from "tenure";

async function answer(): Promise<number[] | string> {{
  try {{
    const model: Model = await load("{URL}", {{ onProgress: ({{ loaded, total }}) => loaded / total }});
    const {{ output }} = await model.run({{ input: {{ data: new Float32Array(48).fill(1), shape: [1, 3, 4, 4] }} }});
    model.destroy();
    return output.dtype === "f32" ? Array.from(output.data) : [];
  }} catch (error) {{
    return error instanceof TenureError && error.code === "no-webgpu" ? "none" : String(error);
  }}
}}
Object.assign(globalThis, {{ answer: answer() }});

// @ts-expect-error
export const wrong = (model: Model) => model.run({{ input: new Float32Array(48) }});
"""


def assert_answers_ones(values):
    assert relative_error([values], Tiny()(torch.ones(1, 3, 4, 4)).detach()) < 1e-4


@pytest.fixture(scope="module")
def heavy(site):
    """48 MiB of weights, as an artifact that holds them on the GPU and as one that streams them."""
    module = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12)))
    for name, budget in [("heavy", None), ("heavy-streamed", "10MiB")]:
        tenure.compile(module, torch.ones(1, 1024), budget=budget, target="portable").save(
            site.folder / f"{name}.tenure"
        )
    return "/heavy.tenure"


def test_scripts_and_wasm_are_at_most_250_kb_gzipped(site):
    package = site.folder / "node_modules" / "tenure"
    size = web_site.gzipped_bytes(list(package.glob("*.js")))
    print(f"{size:,} bytes")
    assert size <= 250_000


def test_a_typescript_program_is_checked_and_bundled(browser, site):
    project = site.folder / "project"
    project.mkdir()
    web_site.npm_install(project, *site.folder.glob("tenure-*.tgz"), *TOOLS)
    (project / "main.ts").write_text(PROGRAM)
    (project / "index.html").write_text('<link rel="icon" href="data:,"><script type="module" src="main.ts"></script>')
    (project / "classic.html").write_text('<link rel="icon" href="data:,"><script src="classic.js"></script>')
    commands = ["tsc --noEmit --strict --module preserve --target es2022 main.ts", "vite build --base ./"]
    for command in [*commands, "esbuild main.ts --bundle --minify --outfile=classic.js"]:
        result = execute("npx", "--no", "--", *command.split(), cwd=project)
        assert result.returncode == 0, result.stdout + result.stderr
    for path in ("/project/dist/", "/project/classic.html"):
        with site.page(browser, path) as page:
            assert_answers_ones(page.evaluate("answer"))


def test_a_model_works_behind_a_proxy_as_frameworks_keep_it(page):
    load(page, URL)
    script = "async () => [...(await new Proxy(model, {}).run({ input: ones(1, 3, 4, 4) })).output.data]"
    assert_answers_ones(page.evaluate(script))


def test_a_signal_ends_a_loading_that_waits_for_its_shaders(page):
    script = """(url) => {
      const stop = new AbortController();
      GPUDevice.prototype.createComputePipelineAsync = () => new Promise(() => {});
      const onProgress = ({ loaded, total }) => loaded === total && setTimeout(() => stop.abort("enough"), 50);
      return load(url, { onProgress, signal: stop.signal }).catch((reason) => [reason, meter.gpu]);
    }"""
    assert page.evaluate(script, URL) == ["enough", 0]


def test_it_runs_in_a_worker(page, site):
    (site.folder / "worker.js").write_text(f"""
      import {{ load }} from "./node_modules/tenure/tenure.js";
      const model = load("{URL}");
      onmessage = async ({{ data: input }}) => {{
        const {{ output }} = await (await model).run({{ input }});
        postMessage(output, [output.data.buffer]);
      }};""")
    script = """new Promise((resolve, reject) => {
      const worker = new Worker("worker.js", { type: "module" });
      Object.assign(worker, { onmessage: ({ data }) => resolve([...data.data]), onerror: reject });
      worker.postMessage(ones(1, 3, 4, 4));
    })"""
    assert_answers_ones(page.evaluate(script))


def test_each_kind_of_source_loads(page):
    script = """async (url) => {
      const bytes = await (await fetch(url)).arrayBuffer();
      const padded = Uint8Array.of(1, ...new Uint8Array(bytes), 2).subarray(1, -1);
      const sources = [new URL(url, location), new Request(url), await fetch(url), new File([bytes], "m"), bytes, padded];
      const models = await Promise.all(sources.map((source) => load(source)));
      return Promise.all(models.map(async (model) => [...(await model.run({ input: ones(1, 3, 4, 4) })).output.data]));
    }"""
    for values in page.evaluate(script, URL):
        assert_answers_ones(values)


def test_models_share_a_device_with_a_page_that_keeps_its_own_faults(page):
    script = """async (url) => {
      const device = await (await navigator.gpu.requestAdapter()).requestDevice();
      let [made, heard] = [0, 0];
      device.addEventListener("uncapturederror", (event) => (heard++, event.preventDefault()));
      const faults = setInterval(() => made < 200 && (made++, device.createSampler({ lodMinClamp: -1 })), 1);
      const models = await Promise.all([url, "/tiny/artifact_v2.tenure"].map((url) => load(url, { device })));
      const results = await Promise.all(models.map((model) => model.run({ input: ones(41, 3, 4, 4) })));
      clearInterval(faults);
      models[0].destroy();
      results.push(await models[1].run({ input: ones(1, 3, 4, 4) }));
      models[1].destroy();
      const left = meter.gpu;
      await device.createBuffer({ size: 4, usage: GPUBufferUsage.MAP_READ }).mapAsync(GPUMapMode.READ);
      await new Promise((resolve) => setTimeout(resolve, 100));
      return { made, heard, left, rows: results.map(({ output }) => [...output.data.subarray(-10)]) };
    }"""
    result = page.evaluate(script, URL)
    assert result["made"] == result["heard"] > 0 == result["left"]
    for values in result["rows"]:
        assert_answers_ones(values)


def test_calls_that_overlap_run_in_order_on_the_values_that_they_were_given(page):
    load(page, "/tiny/artifact_v6.tenure")
    module, xs, target = Tiny(), torch.randn(5, 2, 3, 4, 4), torch.randn(2, 10)
    script = """async ([xs, target]) => {
      const inputs = { input: ones(2, 3, 4, 4), target: tensor(target), learning_rate: ones() };
      const calls = xs.flatMap((x) => {
        inputs.input.data.set(x.values);
        return [model.run(inputs).then(({ loss }) => loss.data[0]), failure(model.run({}))];
      });
      return Promise.all([...calls, model.readState("fc.bias").then(({ data }) => [...data])]);
    }"""
    *results, bias = page.evaluate(script, [[sent(x) for x in xs], sent(target)])
    optimizer = torch.optim.SGD(module.parameters(), 1.0, momentum=0.9)
    for x, loss in zip(xs, results[::2], strict=True):
        optimizer.zero_grad()
        (expected := nn.functional.mse_loss(module(x), target)).backward()
        optimizer.step()
        assert relative_error(loss, expected.item()) < 1e-4
    assert relative_error(bias, module.fc.bias.detach()) < 1e-4


def test_a_signal_ends_a_run_and_destroying_ends_all(page):
    load(page, URL)
    script = """async () => {
      const reason = (call) => call.then(() => "ended", (error) => error.name);
      const long = reason(model.run({ input: ones(100_000, 3, 4, 4) }, { signal: AbortSignal.timeout(300) }));
      const behind = reason(model.run({ input: ones(1, 3, 4, 4) }, { signal: AbortSignal.timeout(1) }));
      const waiting = Promise.race([behind, long.then(() => "late")]);
      const { output } = await model.run({ input: ones(1, 3, 4, 4) });
      const calls = [100_000, 1].map((batch) => failure(model.run({ input: ones(batch, 3, 4, 4) })));
      setTimeout(() => (model.destroy(), model.destroy()), 50);
      return [await long, await waiting, [...output.data], ...(await Promise.all(calls)), await failure(model.resetCaches())];
    }"""
    long, waiting, values, *errors = page.evaluate(script)
    assert long == waiting == "TimeoutError"
    assert_answers_ones(values)
    assert errors == ["destroyed: the model was destroyed; load it again"] * 3


def test_weights_reach_the_gpu_while_they_download(page, site, heavy):
    Files.resume.clear()
    script = """(url) => {
      globalThis.reports = [];
      globalThis.stopped = new AbortController();
      const onProgress = (progress) => reports.push(progress);
      globalThis.loading = [load(url, { onProgress }), load(url, { signal: stopped.signal }).catch((error) => error.name)];
    }"""
    page.evaluate(script, heavy + "?held")
    length = (site.folder / heavy[1:]).stat().st_size
    page.wait_for_function(f"reports.at(-1)?.loaded === {length // 2}")
    assert web_site.heap_bytes(page) < 16 * MIB
    assert page.evaluate("(stopped.abort(), loading[1])") == "AbortError"
    Files.resume.set()
    assert page.evaluate("loading[0].then((model) => model.totalBytes)") == page.evaluate("meter.gpu") > 48 * MIB
    reports = page.evaluate("reports")
    loaded = [report["loaded"] for report in reports]
    assert {report["total"] for report in reports} == {length} == {loaded[-1]} and loaded == sorted(set(loaded))
    assert web_site.heap_bytes(page) < 12 * MIB


def test_the_page_has_its_turn_while_bytes_load_and_gets_their_memory_back(page, heavy):
    script = """async () => {
      const bytes = await (await fetch("/heavy-streamed.tenure")).arrayBuffer();
      let [turns, seen] = [0, new Set()];
      const timer = setInterval(() => turns++);
      globalThis.model = await load(bytes, { onProgress: () => seen.add(turns) });
      clearInterval(timer);
      return seen.size;
    }"""
    assert page.evaluate(script) > 2
    assert page.evaluate("model.hostBytes") <= web_site.heap_bytes(page) < 60 * MIB
    page.evaluate("model.destroy()")
    assert web_site.heap_bytes(page) < 4 * MIB


def test_memory_does_not_grow_from_run_to_run(page):
    load(page, "/tiny/artifact_v2.tenure")
    runs = "async (count) => { for (let run = 0; run < count; run++) await model.run({ input: ones(1 + (run % 3), 3, 4, 4) }); }"
    page.evaluate(runs, 200)
    wasm, heap = page.evaluate("meter.wasm()"), web_site.heap_bytes(page)
    page.evaluate(runs, 600)
    assert page.evaluate("[meter.wasm(), meter.gpuPeak]") == [wasm, page.evaluate("model.totalBytes")]
    assert web_site.heap_bytes(page) < heap + 100_000


def test_a_model_keeps_no_result_alive(page):
    load(page, URL)
    script = "async () => { kept = new WeakRef((await model.run({ input: ones(1, 3, 4, 4) })).output.data.buffer); }"
    page.evaluate(script)
    page.request_gc()
    assert page.evaluate("kept.deref() === undefined")
