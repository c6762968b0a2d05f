"""What the page of `tenure plan --html` says, in headless Chromium. `test_page_input.py` has how it is driven."""

import itertools
import json
import re

import large_steps
import onnx
import pytest
import tenure
import torch
import torchvision
from harness import MIB, TENURE, TINY, execute, refusal
from plan_pages import (
    CURVES,
    JOBS,
    drawn,
    in_the_terminal,
    is_within,
    listed,
    live_at,
    opened,
    painted,
    planned,
    press,
    row,
    rows,
    search,
    values,
    view,
)
from small_jobs import batch, mlp
from torch.nn import functional as F

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><!-- /* data */"
KINDS = {"weight": "streamed weight", "optimizer": "streamed state"}
COLUMNS = {
    "At the peak": "peak_bytes",
    "At most": "most_bytes",
    "Weights": "weight_bytes",
    "Optimiser": "optimizer_bytes",
    "On the host": "host_bytes",
    "Moved": "transferred_bytes",
    "Kernels": "dispatches",
    "FLOPs": "flops",
    "Time": "estimated_ms",
}


def words(text):
    return " ".join(text.replace("`", "").split())


@pytest.mark.parametrize("name", JOBS)
def test_the_answer_comes_first_in_the_terminals_words_and_the_jsons_figures(viewer, name):
    (path, plan), terminal = planned(JOBS[name]), in_the_terminal(JOBS[name])
    with opened(viewer, path) as page:
        answer = page.locator("#answer")
        assert answer.bounding_box()["y"] + answer.bounding_box()["height"] < 900
        verdict = {"budget": "Fits: ", "no fit": "Does not fit: "}.get(name, "Takes ")
        assert page.inner_text("#verdict").startswith(verdict)
        assert page.inner_text("#shares tr:last-child data") in page.inner_text("#verdict")
        assert values(page, "#limit") == {"budget": [512 * MIB], "no fit": [100 * 1024]}.get(name, [])

        at_peak = live_at(plan, plan["peak_step"])
        assert plan["peak_bytes"] == {
            role: sum(it["bytes"] for it in at_peak if it["role"] == role) for role in {it["role"] for it in at_peak}
        }
        shares = {"weights": plan["weight_bytes"], "optimiser": plan["optimizer_bytes"]}
        shares |= {KINDS.get(role, role): size for role, size in plan["peak_bytes"].items()}
        shares |= {"unused": plan["arena_bytes"] - plan["lower_bound_bytes"], "staging": plan["staging_bytes"]}
        assert sum(shares.values()) == plan["total_bytes"]
        shown = dict(zip(page.locator("#shares th").all_inner_texts(), values(page, "#shares"), strict=True))
        assert shown == {name: size for name, size in shares.items() if size} | {"total": plan["total_bytes"]}

        facts = {"time": "estimated_ms", "arena": "arena_bytes", "host": "host_bytes", "moved": "transferred_bytes"}
        for fact, key in facts.items():
            assert values(page, f"#{fact}") == ([plan[key]] if plan[key] else [])
        assert values(page, "#peak") == [plan["lower_bound_bytes"]]
        assert f"step {plan['peak_step']}," in page.inner_text("#peak")
        assert page.locator("#measures li").all_inner_texts() == [words(it) for it in plan["measures"]]

        said = "#obstacles li, #remedies li" if name == "no fit" else "#facts dd > data, #measures li, #cost:visible"
        lines = page.locator(f"{said}, #shares tr:last-child data").all_inner_texts()
        for line in lines:
            assert words(line) in words(terminal) or name == "budget" and line == page.inner_text("#moved > data")
        if name == "budget":
            assert all(it in answer.inner_text() for it in ("chunks of 1", "again after it", "33.0% more FLOPs"))
        if name == "no fit":
            assert all(it in "\n".join(lines) for it in ("bn1 normalises", "--budget", "--freeze-norm"))


def test_a_refusal_replaces_the_older_page_and_its_way_out_works(viewer, tmp_path):
    path, job = tmp_path / "plan.html", ["plan", TINY / "model.onnx", "--shape", "16x3x8x8"]
    assert execute(TENURE, *job, "--html", path).returncode == 0
    assert f"wrote {path}" in refusal(*job, "--html", path, "--budget", "1KiB")
    with opened(viewer, path) as page:
        way_out = page.locator("#remedies li").first.inner_text().split()
        assert execute(TENURE, *job, "--html", path, *way_out).returncode == 0
        page.reload()
        assert page.inner_text("#verdict").startswith("Fits") and not page.is_visible("#refusal")

        refusal("plan", TINY / "artifact_v7.tenure", "--html", path, "--budget", "1KiB")
        page.reload()
        assert page.inner_text("#verdict").startswith("Does not fit")
        assert page.inner_text("#remedies") == "tenure compile with --budget"


@pytest.mark.parametrize("name", CURVES)
def test_the_curve_is_the_same_in_the_chart_the_terminal_and_the_json(viewer, name):
    (path, plan), terminal = planned(CURVES[name]), in_the_terminal(CURVES[name])
    curve = plan["curve"]
    assert len(curve) >= 5
    with opened(viewer, path) as page:
        table = [words(it) for it in page.locator("#points tr").all_inner_texts()]
        assert table == [words(it) for it in terminal.partition("would cost\n")[2].splitlines()[: len(curve) + 1]]
        dots = page.eval_on_selector_all(
            "#chart circle", "all => all.map(it => [it.cx, it.cy].map(it => it.baseVal.value))"
        )
        for axis, key in enumerate(["total_bytes", "estimated_ms"]):
            places, logs = torch.tensor(dots)[:, axis], torch.tensor([float(it[key]) for it in curve]).log()
            assert torch.allclose(*((it - it[0]) / (it[-1] - it[0]) for it in (places, logs)), atol=1e-4)
        assert "this plan" in page.text_content("#chart")

        page.locator("#chart circle").first.click()
        for point, line in zip(curve, table[1:], strict=True):
            advice = page.inner_text("#point")
            assert advice.startswith(f"--budget {line.split()[0]}:")
            assert all(words(measure) in advice for measure in point["measures"])
            page.focus("#points :checked")
            press(page, "ArrowDown")
    with opened(viewer, planned(JOBS["inference"])[0]) as page:
        assert "--curve" in page.inner_text("#curve") and not page.is_visible("#chart")


@pytest.mark.parametrize("name", JOBS)
def test_the_tree_has_each_layers_figures(viewer, name):
    path, plan = planned(JOBS[name])
    layers, at_peak = {it["name"]: it for it in plan["layers"]}, live_at(plan, plan["peak_step"])
    assert not any("%" in it for it in layers)
    for layer, figures in layers.items():
        assert figures["peak_bytes"] == sum(it["bytes"] for it in at_peak if is_within(it["layer"], layer))
    assert all(is_within(it["name"].partition(" (")[0], it["layer"]) for it in at_peak if it["role"] == "saved")
    top = [it for it in layers.values() if it["parent"] is None]
    for key in "dispatches", "flops", "transferred_bytes", "optimizer_bytes", "estimated_ms":
        assert sum(it[key] for it in top) == pytest.approx(plan[key], rel=1e-7)
    assert sum(it["peak_bytes"] for it in top) == plan["lower_bound_bytes"]
    in_order = [it for it in layers if re.fullmatch(r"(body\.)?(conv1|maxpool|layer\d)|fc|smooth|loss", it)]
    expected = [
        "conv1",
        "maxpool",
        "layer1",
        "layer2",
        "layer3",
        "layer4",
        "smooth" if name == "budget" else "fc",
        "loss",
    ]
    assert [it.removeprefix("body.") for it in in_order] == expected[: 7 if name == "inference" else 8]

    block = "body.layer2.0" if name == "budget" else "layer2.0"
    kernels = [it for it in plan["kernels"] if is_within(it["layer"].partition(" (")[0], block)]
    assert layers[block]["dispatches"] == sum(it["times"] for it in kernels)
    assert layers[block]["flops"] == sum(it["flops"] * it["times"] for it in kernels)
    own = {"tensors": [it for it in plan["tensors"] if is_within(it["layer"], block)]}
    if name != "budget":
        most = max(sum(it["bytes"] for it in live_at(own, start["first"])) for start in own["tensors"])
        assert layers[block]["most_bytes"] == most

    with opened(viewer, path) as page:
        assert len(rows(page)) <= 40
        for layer in (it["name"] for it in top):
            row(page, layer).focus()
            press(page, "*")
        assert rows(page) == list(layers)
        headings = page.locator("#layers th").all_inner_texts()[1:]
        assert headings == [heading for heading, key in COLUMNS.items() if any(it[key] for it in top)]
        assert page.locator("#columns dt").all_inner_texts() == headings
        cells = page.eval_on_selector_all(
            "#layers tbody tr", "all => all.map(it => [...it.cells].slice(1).map(it => +(it.firstChild?.value ?? 0)))"
        )
        assert cells == [[it[COLUMNS[heading]] for heading in headings] for it in layers.values()]

        row(page, block).locator(".fold").click()
        assert [it for it in rows(page) if is_within(it, block)] == [block]
        for sign in -1, 1:
            page.click("#layers th button:text('At most')")
            sizes = [sign * layers[it]["most_bytes"] for it in rows(page) if layers[it]["parent"] is None]
            assert sizes == sorted(sizes) and len(sizes) == len(top)


def test_a_layers_weights_and_optimiser_state_are_pytorchs():
    layers = {it["name"]: it for it in planned(JOBS["step"])[1]["layers"]}
    with torch.device("meta"):
        modules = dict(torchvision.models.resnet50().named_modules())
    norms = [name for name, it in modules.items() if isinstance(it, torch.nn.BatchNorm2d)]
    for name, module in modules.items():
        if name and (trained := sum(it.nbytes for it in module.parameters())):
            assert layers[name]["optimizer_bytes"] == trained
    assert len(norms) == 53 and all(layers[it]["weight_bytes"] == 4 * modules[it].weight.nbytes for it in norms)
    assert sum(layers[it]["peak_bytes"] for it in norms) < 0.05 * planned(JOBS["step"])[1]["lower_bound_bytes"]
    assert [it for it in layers if it in norms] == norms


@pytest.mark.parametrize("name", JOBS)
def test_a_click_selects_exactly_that_layer_and_moves_the_map_to_it(viewer, name):
    path, plan = planned(JOBS[name])
    prefix = "body." if name == "budget" else ""
    with opened(viewer, path) as page:
        assert len(painted(page, "mark")) == 0
        for layer in (prefix + it for it in ("conv1", "layer4.1.conv1", "layer1.0", "maxpool")):
            page.focus("#map")
            press(page, "0", *["+"] * 6, *["ArrowRight"] * 3)
            far_in = view(page)
            row(page, layer).click()
            own = [it for it in plan["tensors"] if is_within(it["layer"], layer)]
            assert page.inner_text("#details h2") == layer
            assert sorted(name for name, _ in listed(page, "in the arena")) == sorted(it["name"] for it in own)
            assert all(
                is_within(it["name"].removeprefix("gradient:").partition(" (")[0], layer) or "optimizer" in it["name"]
                for it in own
            )
            assert page.locator("#layers [aria-selected=true] td").first.get_attribute("title") == layer
            (first, last), _ = view(page)
            assert view(page) != far_in and all(first <= it["first"] <= last for it in own)
            assert len(painted(page, "mark")) >= 20
            assert 0 <= page.locator("#map").bounding_box()["y"] < 450


@pytest.mark.parametrize("name", JOBS)
def test_every_row_marks_something_also_on_the_whole_map(viewer, name):
    path, plan = planned(JOBS[name])
    # Those with the least to show: their tensors are far under a pixel, or they have none in the arena.
    smallest = sorted(plan["layers"], key=lambda it: it["most_bytes"])
    unseen, tiny = ([it["name"] for it in smallest if bool(it["most_bytes"]) == has][:3] for has in (False, True))
    with opened(viewer, path) as page:
        for layer in unseen + tiny:
            row(page, layer).click()
            page.click("#zoom-all")
            marked = painted(page, "mark")
            assert len(marked) >= 16 and (layer in unseen or (marked[:, 0] > 74).sum() >= 8), layer


@pytest.mark.parametrize("name", JOBS)
def test_search_finds_weights_state_and_shapes(viewer, name):
    path, plan = planned(JOBS[name])
    shape = {"budget": [1, 256, 100, 100], "no fit": [8, 64, 8, 8]}.get(name, [32, 256, 56, 56])
    with opened(viewer, path) as page:
        found = []
        for spelling in str(shape)[1:-1], f"torch.Size({shape})", "x".join(map(str, shape)):
            search(page, spelling)
            found.append(listed(page, ""))
        assert found[0] and found[0] == found[1] == found[2]
        assert all("x".join(map(str, shape)) in below for _, below in found[0])
        assert page.inner_text("#found").startswith(f"{len(found[0])} tensor") and len(painted(page, "mark"))
        search(page, f"{shape[0]}, {str(shape[1])[:-1]}, {shape[2]}")
        assert "No tensor matches" in page.inner_text("#details") and rows(page) == []

        search(page, "LAYER3.1.conv2 weights")
        weights = listed(page, "resident|host")
        assert weights and all("layer3.1.conv2" in name for name, _ in weights) and len(painted(page, "mark"))
        assert rows(page)[-1].endswith("layer3.1.conv2") and len(rows(page)) <= 4

        search(page, "layer2.0.conv1.weight")
        assert listed(page, "resident|host")
        search(page, "torch.Size([512])" if name != "inference" else "[1000]")
        shapes = page.locator("#details small").all_inner_texts()
        assert shapes and all(re.search(r"[\[x](512|1000)[x\]]", it) for it in shapes)

        search(page, "optimizer state")
        state = listed(page, "resident" if plan["fits"] else "host")
        assert ("optimizer.momentum.fc.bias" in dict(state)) == (name in ("step", "no fit"))
        if name == "step":
            assert sum(values(page, "#details .row")) == plan["optimizer_bytes"]
        search(page, "")
        assert page.inner_text("#details h2") == "Live at the peak" and len(rows(page)) > 8


@pytest.mark.parametrize("name", JOBS)
def test_what_is_on_the_host_is_shown_as_such(viewer, name):
    path, plan = planned(JOBS[name])
    streams = plan["streamed_bytes"] > 0
    with opened(viewer, path) as page:
        assert streams == (name in ("budget", "no fit")) == ("streamed weight" in page.inner_text("#legend"))
        for colour in "streamed-weight", "upload", "download":
            assert (len(painted(page, colour)) > 20) == streams
        search(page, "streamed weights layer4.1.conv2")
        assert bool(listed(page, "on the host")) == streams and not listed(page, "resident")
        if streams:
            page.click("#details .row:has-text('on the host')")
            assert "on the host" in page.inner_text("#details") and "resident" not in page.inner_text("#details")
            page.click("#details .row:has-text('upload')")
            assert re.search(r"moves \S+ \S+ to the device", page.inner_text("#details"))
            assert listed(page, "Writes")[0][1].startswith("streamed weight")


def test_a_language_models_page_has_its_cache_and_its_prompts_plan(viewer):
    path, plan = planned(f"{TINY / 'language'}")
    with opened(viewer, path) as page:
        assert values(page, "#shares tr:has(th:text('cache'))") == [plan["cache_bytes"]]
        assert "live at most, for tokens" in page.inner_text("#others")
        search(page, "layers.1 o_proj weights")
        assert rows(page)[-1] == "model.layers.1.self_attn.o_proj"
    message = refusal("plan", TINY / "language", "--context", 64, "--budget", "4KiB")
    assert "the cache takes" in message and "--context" in message and "optimiser" not in message


def test_a_name_stays_text(viewer, tmp_path):
    model, path = onnx.load(TINY / "model.onnx"), tmp_path / "plan.html"
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = HOSTILE
    onnx.save(model, tmp_path / "<b>.onnx")
    assert execute(TENURE, "plan", tmp_path / "<b>.onnx", "--shape", "2x3x8x8", "--html", path).returncode == 0
    with opened(viewer, path) as page:
        search(page, "</script>")
        assert HOSTILE in rows(page) and HOSTILE in page.inner_text("#layers")
        page.click("#details .row")
        assert page.inner_text("#details h2") == HOSTILE and page.inner_text("h1").endswith("<b>.onnx")
        assert page.title().endswith("memory plan") and page.locator("img, b").count() == 0


def test_python_has_the_curve_and_a_notebook_its_page(viewer, tmp_path, traces):
    module = mlp()
    options = {"loss": F.mse_loss, "optimizer": torch.optim.Adam(module.parameters())}
    plain = tenure.plan(module, batch(), **options)
    traced = len(traces)
    refused = tenure.plan(module, batch(), **options, budget=100, curve=True)
    assert plain.curve is None and len(traces) == 2 * traced
    curve = refused.curve
    assert len(curve) >= 5 and curve[0]["total_bytes"] <= refused.min_budget_bytes
    assert (curve[-1]["total_bytes"], curve[-1]["estimated_ms"]) == (plain.total_bytes, plain.estimated_ms)
    for a, b in itertools.pairwise(curve):
        assert a["total_bytes"] < b["total_bytes"] and a["estimated_ms"] > b["estimated_ms"]
    middle = tenure.plan(module, batch(), **options, budget=curve[2].pop("budget_bytes"))
    assert curve[2] == {key: getattr(middle, key) for key in curve[2]}
    assert "What each budget would cost" in repr(refused) and json.dumps(refused.layers)

    (path := tmp_path / "notebook.html").write_text(refused._repr_html_(), encoding="utf-8")
    with opened(viewer, path) as page:
        frame = page.frames[1]
        assert frame.inner_text("#verdict").startswith("Does not fit") and 'budget="' in frame.inner_text("#remedies")
        assert drawn(frame).locator("#chart circle").count() == len(curve)
        frame.click("#to-layers")
        press(page, "ArrowDown", "Enter")
        assert frame.inner_text("#details h2") == refused.layers[1]["name"]


@pytest.mark.slow
def test_the_page_of_a_7b_models_step_shows_its_layers_on_request(viewer, tmp_path):
    """`benches/page.py` times it."""
    make, budget = large_steps.PLANNED["Llama 7B with LoRA"]
    step = make()
    plan = tenure.plan(step.module, **step.arguments(), budget=budget * MIB)
    (path := tmp_path / "plan.html").write_text(plan.html(), encoding="utf-8")
    with opened(viewer, path) as page:
        assert values(page, "#shares")[-1] == plan.total_bytes and len(rows(page)) <= 40
        search(page, "layers.31.mlp.down_proj.lora_B optimiser")
        assert len({name for name, _ in listed(page, "")}) == 2
        page.locator("#layers tbody tr").last.click()
        assert page.inner_text("#details h2").endswith("layers.31.mlp.down_proj.lora_B.default")
