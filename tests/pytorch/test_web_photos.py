"""Photos in a page: their pixels against Pillow and timm, and the example as its user drives it."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from harness import ROOT, TINY, tenure
from PIL import ExifTags, Image, ImageCms, ImageOps
from playwright.sync_api import expect
from safetensors.torch import save_file
from small_jobs import Function
from timm.data import create_transform
from web_pages import Tiny, load, received

CAT, SIDEWAYS = ROOT / "photos" / "cat.jpg", ROOT / "tests" / "data" / "photos" / "sideways.jpg"
EXAMPLE = "/node_modules/tenure/example/"
HOSTILE = "<img src=x onerror=\"document.title='run'\">"
STATISTICS = {"mean": [0.5, 0.25, 0], "std": [1, 0.5, 2]}


def with_settings(page, site, *options):
    load(page, site.compile(TINY / "model.onnx", "--target", "portable-cpu", *options)[0])


def prepared(page, site, content):
    (site.folder / "photo").write_bytes(content)
    script = "async () => plain(await model.prepare(await (await fetch('photo', { cache: 'no-store' })).blob()))"
    return received(page.evaluate(script))[0]


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_each_way_to_resize_gives_timms_pixels(page, site):
    cat = Image.open(CAT)
    for interpolation, crop_mode, size in [
        ("bicubic", "center", [32, 32]),
        ("bilinear", "center", [21, 40]),
        ("lanczos", "squash", [33, 20]),
        ("bicubic", "border", [31, 31]),
        ("nearest", "center", [32, 32]),
    ]:
        config = {"input_size": [3, *size], "interpolation": interpolation, "crop_pct": 0.875, "crop_mode": crop_mode}
        (site.folder / "config.json").write_text(json.dumps(config | STATISTICS))
        with_settings(page, site, "--preprocess", site.folder / "config.json")
        for image in (cat, cat.crop((200, 100, 217, 123))):
            expected = create_transform(**config, **STATISTICS)(image)
            got = prepared(page, site, saved(image, "PNG"))
            np.testing.assert_allclose(got, expected, atol=2.01 / 255 / 0.5, err_msg=str(config))


def test_photos_as_people_keep_them_give_pillows_pixels(page, site):
    with_settings(page, site, "--resize", "40x40", "--mean", 0, "--std", 1)
    cat = Image.open(CAT)
    translucent = cat.convert("RGBA")
    translucent.putalpha(Image.linear_gradient("L").resize(cat.size).point(lambda alpha: max(2 * alpha - 255, 0)))
    files = [CAT.read_bytes(), SIDEWAYS.read_bytes(), saved(translucent, "PNG"), saved(cat, "WEBP"), saved(cat, "BMP")]
    files += [saved(cat.convert("L"), "JPEG"), saved(cat.convert("CMYK"), "JPEG"), saved(cat.quantize(), "PNG")]
    files += [saved(translucent.convert("LA"), "PNG"), saved(translucent, "WEBP", lossless=True, exact=True)]
    red_for_green = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes().replace(b"rXYZ", b"tXYZ")
    red_for_green = red_for_green.replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")
    files.append(saved(cat, "JPEG", icc_profile=red_for_green))
    for orientation in range(2, 9):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        files += [saved(cat, "JPEG", exif=exif), saved(translucent, "PNG", exif=exif)]
    for number, content in enumerate(files):
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
        expected = np.asarray(upright.resize((40, 40), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
        np.testing.assert_allclose(prepared(page, site, content) * 255, expected, atol=2, err_msg=f"file {number}")
    for content in (CAT.read_bytes()[:5000], saved(cat, "PNG")[:5000], b"", b"<html>"):
        error = page.evaluate(
            "(bytes) => failure(model.prepare(new File([Uint8Array.from(bytes)], 'a.jpg')))", list(content)
        )
        assert error.startswith("input: cannot read a.jpg: it is damaged")
    assert "the photo: give a File, or an image that has loaded" in page.evaluate("failure(model.prepare(new Image()))")


@pytest.fixture(scope="module")
def classifier(site):
    """With labels that look like markup, one of them far wider than the page."""
    labels = [f"{HOSTILE} {'m' * 20 * index}" for index in range(10)]
    weights = site.folder / "labelled.safetensors"
    save_file(Tiny().state_dict(), weights, {"tenure_labels_v1": json.dumps(labels)})
    settings = ["--resize", 12, "--crop", 8, "--mean", 0.5, "--std", 0.2]
    return site.folder / site.compile(TINY / "model.onnx", "--weights", weights, *settings)[0][1:]


def assert_shows(page, artifact, photo):
    """What the command says of this photo."""
    expect(page.locator("#photo-status")).to_contain_text(f"{photo.name}, in ", timeout=300_000)
    (expected,) = tenure("run", artifact, photo)["predictions"].values()
    assert page.locator(".label").all_text_contents() == [it["label"] for it in expected]
    shares = [float(text.removesuffix("%")) for text in page.locator(".share").all_text_contents()]
    assert shares == pytest.approx([100 * it["probability"] for it in expected], abs=0.5)


def choose(page, field, file):
    page.keyboard.press("Tab")
    expect(page.get_by_label(field, exact=True)).to_be_focused()
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    chooser.value.set_files(file)


def drop(page, *files):
    data = {"items": [], "files": [str(file) for file in files], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 100, "y": 50, "data": data})


def test_the_example_works_by_keyboard_at_400_px_and_names_stay_text(browser, site, classifier, tmp_path):
    model, photo = shutil.copy(classifier, tmp_path / f"{HOSTILE}.tenure"), tmp_path / f"{HOSTILE}{'m' * 150}.jpg"
    shutil.copy(CAT, photo)
    with site.page(browser, EXAMPLE, viewport={"width": 400, "height": 800}) as page:
        # Playwright takes over the browser's dialog only a moment after it has a listener, and a reload waits for that.
        page.on("filechooser", lambda _: None)
        page.reload()
        choose(page, "Model", model)
        choose(page, "Photo", photo)
        assert_shows(page, classifier, photo)
        planned = tenure("plan", classifier)["total_bytes"]
        assert page.inner_text("#model-status").startswith(
            f"{HOSTILE}.tenure. Planned memory: {planned / 1024:.1f} KiB"
        )
        assert page.title() != "run" and page.locator("img").count() == 1
        assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_the_example_takes_dropped_files_and_says_what_is_wrong_with_them(browser, site, classifier):
    with site.page(browser, EXAMPLE + "?model=/absent.tenure") as page:
        expect(page.locator("#model-error")).to_contain_text("404")
        drop(page, CAT)
        expect(page.locator("#photo-status")).to_have_text("cat.jpg waits for a model")
        drop(page, TINY / "artifact_v1.tenure")
        expect(page.locator("#model-error")).to_contain_text("classifies no photos", timeout=60_000)
        drop(page, TINY / "artifact_v2.tenure", classifier)
        assert_shows(page, classifier, CAT)
        drop(page, TINY / "data.npz")
        expect(page.locator("#photo-error")).to_contain_text("cannot read data.npz")
        assert page.locator(".label").count() == 0
        drop(page, CAT, SIDEWAYS)
        assert_shows(page, classifier, SIDEWAYS)
        assert page.locator(".error").all_inner_texts() == ["", ""]
        assert page.evaluate("meter.gpu") == tenure("plan", classifier)["total_bytes"]


def test_a_thousand_classes_are_imagenets_and_features_have_none(page, site):
    source = site.exported("wide", Function(lambda x: x.flatten(1)[:, :1000]), (torch.ones(1, 3, 20, 20),))
    settings = ["--resize", "20x20", "--mean", 0, "--std", 1]
    assert load(page, site.compile(source, *settings)[0])["labels"][285] == "Egyptian cat"
    assert load(page, site.compile(source, *settings, "--output", "output")[0])["labels"] is None


@pytest.mark.slow
def test_the_example_knows_a_cat(browser, site):
    url, _ = site.compile("resnet18", "--target", "portable-cpu")
    with site.page(browser, f"{EXAMPLE}?model={url}") as page:
        drop(page, CAT)
        assert_shows(page, site.folder / url[1:], CAT)
        assert page.locator(".label").first.inner_text() == "Egyptian cat"
