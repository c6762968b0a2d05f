"""`tenure embed` against timm, read through pandas, and under every way of being stopped."""

import json
import random
import re
import resource
import signal
import subprocess
import time

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from harness import MIB, ROOT, TENURE, execute, metered, tenure, under_meter
from PIL import Image

PHOTOS = ROOT.parent / "shared" / "data" / "photos"
TINY = ROOT / "tests" / "data" / "tiny" / "model.onnx"
COUNT = 3000


def job(photos, store, *options):
    return ("embed", TINY, photos, "-o", store, "--resize", "4x4", "--mean", 0, "--std", 1, *options)


def write_photos(folder, count):
    """Gives ONNX Runtime's vector for each."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, 4, 4, 3), dtype=np.uint8)
    names = [f"{number // 1000}/{number:06}.bmp" for number in range(count)]
    for name, photo in zip(names, pixels, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(folder / name)
    batch = (pixels.transpose(0, 3, 1, 2) / 255).astype(np.float32)
    return dict(zip(names, onnxruntime.InferenceSession(TINY).run(None, {"input": batch})[0], strict=True))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    return folder, write_photos(folder, COUNT)


def checked_rows(store, expected):
    table = pd.read_parquet(store)
    assert table["name"].is_unique
    if len(table):
        assert np.allclose(np.stack(table["embedding"]), [expected[name] for name in table["name"]], atol=1e-5)
    return len(table)


def assert_a_rerun_finishes(photos, store):
    done = checked_rows(store, photos[1])
    report = tenure(*job(photos[0], store))
    assert (report["embedded"], report["skipped"]) == (COUNT - done, done)
    assert checked_rows(store, photos[1]) == COUNT
    assert {path.name for path in store.iterdir() if path.suffix != ".parquet"} == {"_lock", "_store.json"}


def started(photos, store, *options):
    """The job, once it is about to take its first photo."""
    words = [str(word) for word in (TENURE, *job(photos, store, "--batch", 1, *options))]
    # It inherits that Python ignores SIGXFSZ.
    process = subprocess.Popen(
        words, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, restore_signals=False
    )
    assert any(line.startswith("planned memory") for line in process.stderr)
    return process


@pytest.mark.skipif(not PHOTOS.exists(), reason="the photos are not beside this checkout")
def test_photos_as_people_keep_them_get_timms_features(tmp_path):
    expected = json.loads((PHOTOS / "expected.json").read_text())
    report = tenure("embed", "resnet18", PHOTOS / "images", "-o", tmp_path)
    assert [failure["name"] for failure in report["failed"]] == expected["failed"]
    table = pd.read_parquet(tmp_path)
    assert sorted(table["name"]) == sorted(expected["images"])
    pairs = [(got, expected["images"][name]["features"]) for name, got in table.itertuples(index=False)]
    least = min(np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)
    print(f"least cosine: {least:.5f}")
    assert least >= 0.999


def test_every_format_is_read_whole_and_refused_when_cut(tmp_path):
    photo, folder = Image.open(ROOT / "photos" / "cat.jpg").resize((120, 80)), tmp_path / "photos"
    folder.mkdir()
    forms = {"a.jpg": {"progressive": True}, "b.png": {}, "c.webp": {}, "d.webp": {"lossless": True}, "e.bmp": {}}
    for name, options in forms.items():
        photo.save(folder / name, **options)
        whole = (folder / name).read_bytes()
        for share in (0.3, 0.9, 0.99):
            (folder / f"cut{share}{name}").write_bytes(whole[: int(len(whole) * share)])
    assert len(tenure(*job(folder, tmp_path / "store"))["failed"]) == 3 * len(forms)
    table = pd.read_parquet(tmp_path / "store")
    assert list(table["name"]) == list(forms) and np.allclose(
        np.stack(table["embedding"]), table["embedding"][1], atol=0.01
    )


def test_kills_at_random_moments_lose_and_repeat_nothing(photos, tmp_path):
    moments, counts = random.Random(0), []
    for attempt in range(8):
        process = started(photos[0], tmp_path, "--checkpoint-every", 7)
        # Every other job gets as far as a checkpoint, however busy the machine is.
        files = len(list(tmp_path.glob("*.parquet")))
        while attempt % 2 and len(list(tmp_path.glob("*.parquet"))) == files and process.poll() is None:
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.06))
        process.kill()
        process.communicate()
        counts.append(checked_rows(tmp_path, photos[1]))
    assert counts == sorted(counts) and 0 < counts[-1] < COUNT
    assert_a_rerun_finishes(photos, tmp_path)


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_job_writes_what_it_has(photos, interruption, tmp_path):
    process = started(photos[0], tmp_path, "--checkpoint-every", COUNT)
    time.sleep(0.3)
    process.send_signal(interruption)
    written = re.search(r"interrupted\n  (\d+) new photos", process.communicate()[1])
    assert process.returncode == 1 and 0 < checked_rows(tmp_path, photos[1]) == int(written[1]) < COUNT
    assert_a_rerun_finishes(photos, tmp_path)


def test_a_write_that_fails_leaves_the_store_as_it_was(photos, tmp_path):
    tenure(*job(photos[0], tmp_path, "--shard", "0/4"))
    # Past this limit on a file's size, writing fails as it does on a full disk. It is set late, since a driver may
    # keep its memory in a file.
    process = started(photos[0], tmp_path)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8192, 8192))
    message = process.communicate()[1]
    assert process.returncode == 1 and "cannot write" in message and "run the same command" in message
    assert_a_rerun_finishes(photos, tmp_path)


@pytest.mark.parametrize("submissions", [2, 60, 61, 62])
def test_a_lost_device_leaves_only_right_rows(photos, submissions, tmp_path):
    result = under_meter(*job(photos[0], tmp_path), meter=("--lose-after", submissions))
    assert result.returncode == 1 and "was lost" in result.stderr
    assert (checked_rows(tmp_path, photos[1]) > 0) == (submissions > 2)
    assert_a_rerun_finishes(photos, tmp_path)


@pytest.mark.slow
def test_ten_times_the_photos_take_the_same_memory_but_for_their_names(tmp_path):
    device, host = [], []
    for count in (10_000, 100_000):
        folder = tmp_path / str(count)
        expected = write_photos(folder / "photos", count)
        device.append(metered(*job(folder / "photos", folder / "metered"))[1])
        result = execute("/usr/bin/time", "-f", "%M %e", TENURE, *job(folder / "photos", folder / "store"))
        kibibytes, seconds = result.stderr.splitlines()[-1].split()
        host.append(1024 * int(kibibytes))
        print(f"{count} photos: {device[-1]}, host {host[-1] / MIB:.0f} MiB, {seconds} s")
        assert checked_rows(folder / "store", expected) == count
    assert device[0] == device[1] and host[1] - host[0] < 90_000 * 300
