"""What a model is given for a photo, against Pillow and timm."""

import io
import itertools
import json
import struct
import zlib

import numpy as np
import onnx
import pytest
from harness import ROOT, TINY, tenure
from onnx import helper
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo


def pixels(folder, content, *options):
    """What a model is given for this photo, from 0 to 255."""
    x, y = (helper.make_tensor_value_info(name, 1, ["n", 3, "h", "w"]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "case", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "m.onnx")
    (folder / "photo").write_bytes(content)
    tenure("run", folder / "m.onnx", folder / "photo", *options, "-o", folder / "out")
    return np.load(folder / "out" / "y.npy")[0].transpose(1, 2, 0) * 255


def assert_as_pillow(folder, content):
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB"), "f")
    height, width, _ = expected.shape
    got = pixels(folder, content, "--resize", f"{height}x{width}", "--mean", 0, "--std", 1)
    np.testing.assert_allclose(got, expected, atol=3)


def ramp(kind, width=41, height=27, **options):
    y, x = np.mgrid[:height, :width]
    file = io.BytesIO()
    Image.fromarray(np.stack([x * 255 // width, y * 255 // height, x + y], -1).astype("u1")).save(file, kind, **options)
    return file.getvalue()


def orientation(value, kind=3):
    """A TIFF header with one tag, as a SHORT (3) or a LONG (4)."""
    return b"II*\0" + struct.pack("<IHHHIII", 8, 1, 274, kind, 1, value, 0)


def assert_as_timm(folder, **config):
    from timm.data import create_transform

    config |= {"interpolation": "bicubic", "mean": [0.5, 0.25, 0], "std": [1, 1, 1]}
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    expected = create_transform(**config)(Image.open(io.BytesIO(ramp("PNG")))).permute(1, 2, 0) * 255
    np.testing.assert_allclose(pixels(folder, ramp("PNG"), "--preprocess", folder / "config.json"), expected, atol=2)


def test_exif_orientation_in_an_unusual_form_is_applied(tmp_path):
    plain = ramp("WEBP", lossless=True, exif=orientation(3))
    tag = b"Exif\0\0" + orientation(3)
    chunks = plain[8 : plain.rindex(b"EXIF")] + b"EXIF" + struct.pack("<I", len(tag)) + tag
    assert_as_pillow(tmp_path, b"RIFF" + struct.pack("<I", len(chunks)) + chunks)


@pytest.mark.parametrize("mode", ["border", "center", "squash"])
@pytest.mark.parametrize(("size", "share"), [((16, 16), 1.0), ((16, 16), 1.15), ((12, 22), 0.9), ((21, 12), 1.3)])
def test_a_timm_config_that_pads_is_followed(tmp_path, mode, size, share):
    assert_as_timm(tmp_path, input_size=(3, *size), crop_pct=share, crop_mode=mode)


def with_text(key, text, **options):
    info = PngInfo()
    info.add_text(key, text, **options)
    return ramp("PNG", pnginfo=info)


def after_the_pixels(name, content):
    chunk = struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
    return ramp("PNG")[:-12] + chunk + ramp("PNG")[-12:]


def jpeg(**options):
    return ramp("JPEG", quality=100, subsampling=0, **options)


EXIF = b"Exif\0\0"
TURNED = {
    **{f"orientation {it}": jpeg(exif=EXIF + orientation(it)) for it in range(2, 9)},
    "a long": jpeg(exif=EXIF + orientation(6, kind=4)),
    "big-endian": jpeg(exif=EXIF + b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 274, 3, 1, 6, 0, 0)),
    "no next directory": jpeg(exif=EXIF + orientation(6)[:-4]),
    "XMP": jpeg(xmp=b'<rdf:Description tiff:Orientation="8"/>'),
    "EXIF beside XMP": jpeg(exif=EXIF + orientation(6), xmp=b'<rdf:Description tiff:Orientation="8"/>'),
    "WebP's XMP": ramp("WEBP", lossless=True, xmp=b"<tiff:Orientation>6</tiff:Orientation>"),
    "PNG": ramp("PNG", exif=orientation(6)),
    "late in a PNG": after_the_pixels(b"eXIf", orientation(6)),
    "as text in a PNG": with_text("Raw profile type exif", f"\nexif\n32\n{(EXIF + orientation(5)).hex()}\n", zip=True),
    "PNG's XMP": after_the_pixels(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<a tiff:Orientation="6"/>'),
}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", TURNED)
def test_an_orientation_is_found_wherever_pillow_finds_it(tmp_path, name):
    assert Image.open(io.BytesIO(TURNED[name])).getexif()[274] > 1
    assert_as_pillow(tmp_path, TURNED[name])


def cat(mode="RGB", size=(320, 213), **options):
    Image.open(ROOT / "photos" / "cat.jpg").resize(size).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def unusable(folder, files):
    (folder / "photos").mkdir()
    for number, content in enumerate(files):
        (folder / "photos" / f"{number}.jpg").write_bytes(content)
    options = "--resize", "4x4", "--mean", 0, "--std", 1, "-o", folder / "store"
    return tenure("embed", TINY / "model.onnx", folder / "photos", *options)["failed"]


CODINGS = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"progressive": True, "restart_marker_blocks": 3}]


def test_every_coding_of_a_jpeg_and_a_harmless_quirk_are_read(tmp_path):
    kinds = itertools.product(["L", "RGB", "CMYK"], [(1, 1), (17, 9), (161, 120)], range(3), [20, 100], CODINGS)
    files = [cat(mode, size, subsampling=rate, quality=quality, **it) for mode, size, rate, quality, it in kinds]
    for whole in (cat(**it) for it in CODINGS):
        files += [whole[:-2] + filler + whole[-2:] for filler in (bytes(40), b"\xff" * 5, b"abc")]
        files += [whole + b"more" * 9, whole[:20] + bytes(7) + whole[20:]]
    assert unusable(tmp_path, files) == []


def test_a_jpeg_that_is_damaged_mid_stream_is_refused(tmp_path, capfd):
    from torchvision.io import decode_image

    random, files = np.random.default_rng(0), []
    for whole in (cat(quality=90, **it) for it in CODINGS):
        for at in random.integers(1000, len(whole) - 3000, 8):
            start, end = whole[:at], whole[-2:]
            files += [start + filler + whole[at + 1024 :] for filler in (b"", bytes(1024), random.bytes(1024))]
            files += [start + end, start.ljust(len(whole) - 2, b"\0") + end]
    refused = {it["name"] for it in unusable(tmp_path, files)}
    assert len(refused) > 0.98 * len(files)
    # The rest are valid streams by chance, at which libjpeg does not warn either.
    for path in (it for it in (tmp_path / "photos").iterdir() if it.name not in refused):
        decode_image(str(path))
    assert "Corrupt" not in capfd.readouterr().err
    decode_image(str(tmp_path / "photos" / "0.jpg"))
    assert "Corrupt" in capfd.readouterr().err
