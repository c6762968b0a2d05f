"""Pages of `tenure plan --html`, and what a user does with them."""

import base64
import contextlib
import functools
import io
import json
import re
import tempfile
from pathlib import Path

import numpy as np
from harness import TENURE, TINY, execute
from PIL import Image

SGD = "--loss cross-entropy --optimizer sgd --momentum 0.9"
JOBS = {
    "inference": "resnet50 --batch 32",
    "step": f"resnet50 --batch 32 {SGD}",
    "budget": "fpn-p3 --batch 40 --loss info-nce --freeze-norm --budget 512MiB",
    "no fit": f"resnet18 --shape 8x3x32x32 {SGD} --budget 100KiB",
}
# A curve plans a dozen times, so these are small.
SMALL = f"{TINY / 'model.onnx'} --shape 16x3x8x8 --curve"
CURVES = {
    "inference": SMALL,
    "step": f"{SMALL} {SGD}",
    "budget": f"{SMALL} {SGD} --budget 25KiB",
    "no fit": f"{SMALL} {SGD} --budget 1KiB",
}
DESKTOP = {"viewport": {"width": 1400, "height": 900}}
PHONE = {"viewport": {"width": 400, "height": 760}, "has_touch": True, "is_mobile": True}
# The canvas's margins around the boxes, in pixels.
LEFT, FOOT = 68, 20
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}

_folder = tempfile.TemporaryDirectory()


@functools.cache
def planned(job):
    """Its page and its JSON."""
    path = Path(tempfile.mkdtemp(dir=_folder.name)) / "plan.html"
    report = execute(TENURE, "plan", *job.split(), "--json", "--html", path)
    plan = json.loads(report.stdout)
    assert report.returncode == (not plan["fits"]), report.stderr
    return path, plan


def in_the_terminal(job):
    result = execute(TENURE, "plan", *job.split())
    return result.stdout + result.stderr


@contextlib.contextmanager
def opened(browser, path, device=DESKTOP):
    """Nothing may reach its console, or the network."""
    page, faults = browser.new_page(**device), []
    page.set_default_timeout(10_000)
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
    page.goto(path.as_uri())
    yield drawn(page)
    assert faults == []


def drawn(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return drawn(page)


def search(page, text):
    page.click("#search")
    press(page, "ControlOrMeta+A", "Backspace").keyboard.type(text)
    assert drawn(page).input_value("#search") == text


def values(page, selector):
    """The exact figures behind the rounded ones."""
    return [float(it) for it in page.eval_on_selector_all(f"{selector} data", "all => all.map(it => it.value)")]


def row(page, name):
    """Unfolds the layers around it with clicks."""
    for dot in re.finditer(r"\.", name):
        fold = page.locator(f'#layers tr[aria-expanded=false]:has(td[title="{name[: dot.start()]}"]) .fold')
        if fold.count():
            fold.click()
    return page.locator(f'#layers tr:has(td[title="{name}"])')


def rows(page):
    return page.eval_on_selector_all("#layers tbody td:first-child", "all => all.map(it => it.title)")


def focused_row(page):
    return page.evaluate("document.activeElement.cells?.[0].title")


def listed(page, heading):
    """The name and the second line of each entry under the headings of the details that match."""
    while (more := page.locator("#details .more")).count():
        more.first.click()
    entries = page.evaluate(
        """() => { let heading = ""; return [...details.children].flatMap((it) => {
            if (it.tagName === "H3") heading = it.textContent;
            return it.matches(".row") ? [[heading, ...[...it.querySelector(".name").children].map((it) => it.textContent)]] : [];
        }); }"""
    )
    return [(name, below) for above, name, below in entries if re.search(heading, above)]


def view(page):
    """The first and last step that the map says that it shows, and its first address and its height."""
    text = drawn(page).inner_text("#range")
    first, last, *sizes = re.fullmatch(r"steps (\d+) to (\d+), (\S+) (\S+) from (\S+) (\S+)", text).groups()
    return (int(first), int(last)), (float(sizes[2]) * UNITS[sizes[3]], float(sizes[0]) * UNITS[sizes[1]])


def pixels(page):
    """Of the map."""
    address = drawn(page).evaluate("map.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))


def painted(page, colour):
    """The places on the map, as (y, x), that have one of the page's colours."""
    probe = """(name) => {
        const it = document.body.appendChild(document.createElement("i"));
        it.style.color = `var(--${name})`;
        return getComputedStyle(it).color;
    }"""
    wanted, image = [int(it) for it in re.findall(r"\d+", page.evaluate(probe, colour))], pixels(page).astype(int)
    return np.argwhere((np.abs(image[..., :3] - wanted).max(-1) <= 12) & (image[..., 3] > 200))


def live_at(plan, step):
    """By the JSON's list of tensors. Of two in the same bytes, the later one counts."""
    live = [it for it in plan["tensors"] if it["first"] <= step <= it["last"]]
    latest_first = sorted(live, key=lambda it: -it["first"])
    places = {(it["buffer"], it["offset"]): it for it in latest_first[::-1]}
    return list(places.values())


def is_within(name, layer):
    return name == layer or name.startswith(f"{layer}.")
