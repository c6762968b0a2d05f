"""`tenure plan --html`, in headless Chromium."""

import onnx
import pytest
from harness import ROOT, tenure

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><!-- /* data */"


@pytest.fixture
def show(browser, tmp_path):
    page, faults = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.endswith("plan.html") or faults.append(request.url))

    def show(*arguments):
        plan = tenure("plan", *arguments, "--html", tmp_path / "plan.html")
        page.goto((tmp_path / "plan.html").as_uri())
        return page, plan

    yield show
    assert faults == []


def picture(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.evaluate("document.getElementById('map').toDataURL()")


def search(page, text):
    page.click("#search")
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.press("Backspace")
    page.keyboard.type(text)
    assert page.input_value("#search") == text


def test_search_click_zoom_and_sort_on_a_training_step(show):
    page, plan = show("resnet101", "--batch", 32, "--loss", "cross-entropy", "--optimizer", "sgd", "--momentum", 0.9)
    tensor = next(tensor for tensor in plan["tensors"] if tensor["name"] == "conv1")
    assert page.inner_text("#details h2") == "Live at the peak"
    base = sum(
        max(t["offset"] + t["bytes"] for t in plan["tensors"] if t["buffer"] == b) for b in range(tensor["buffer"])
    )
    share = (base + tensor["offset"] + tensor["bytes"] / 2) / plan["arena_bytes"]
    page.click("#map", position={"x": 400, "y": 518 - 380 * share})
    details = page.inner_text("#details")
    assert details.startswith("conv1\n") and all(
        text in details for text in ("f32[32x64x112x112]", "bn1 (backward)", "@compute")
    )

    before = picture(page)
    search(page, "LAYER3.22.conv2")
    names = page.locator("#details .name").all_inner_texts()
    assert names and picture(page) != before
    assert all(
        name.startswith("layer3.22") for name in page.locator("tbody tr:visible td:first-child").all_inner_texts()
    )
    page.click("#details .row")
    assert page.inner_text("#details h2") == names[0]
    page.keyboard.press("Escape")
    assert page.inner_text("#details h2") != names[0]

    search(page, "")
    page.click("#zoom-all")
    whole = picture(page)
    page.hover("#map")
    page.mouse.wheel(0, -400)
    page.wait_for_function("view.x[0] > 0")
    assert picture(page) != whole
    page.click("#zoom-all")
    assert picture(page) == whole
    page.focus("#theme")
    page.keyboard.press("Enter")
    assert picture(page) != whole

    page.click("th button:text('Arena bytes written')")
    assert page.inner_text("tbody tr td:nth-child(4)").endswith("MiB")
    page.click("th button:text('Arena bytes written')")
    assert page.inner_text("tbody tr td:nth-child(4)").endswith((" B", " KiB"))


def test_a_name_stays_text(show, tmp_path):
    model = onnx.load(ROOT / "tests" / "data" / "tiny" / "model.onnx")
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = HOSTILE
    onnx.save(model, tmp_path / "<b>.onnx")
    page, _ = show(tmp_path / "<b>.onnx", "--shape", "2x3x8x8")
    search(page, "</script>")
    page.click("#details .row")
    assert page.inner_text("#details h2") == HOSTILE and page.inner_text("h1").endswith("<b>.onnx")
    assert page.title().endswith("memory plan") and page.locator("img, b").count() == 0
