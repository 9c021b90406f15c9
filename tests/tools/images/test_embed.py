import hashlib
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from relfeed_service.cli import main
from relfeed_service.tools.images.decoding import decode_image
from relfeed_service.tools.images.embedding import embed_directory
from relfeed_service.tools.images.extractors import DescriptorExtractor
from tests.servers import RELFEED, wait_until
from tests.tools.images.samples import make_noise_image, save_image, write_digit_images, write_noise_images


@pytest.fixture
def run_embed(capsys):
    def run_command(*arguments, status=0):
        assert main(["embed", "--features", "descriptors", *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    return run_command


@pytest.fixture
def image_directory(tmp_path):
    return write_noise_images(tmp_path / "pets", "cats/1.png", "cats/2.png", "dogs/1.png")


def load_arrays(path="pets.npz"):
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def test_embed_writes_standardized_features_classes_and_ids(run_embed, image_directory):
    assert "Features: colour, edge and texture descriptors" in run_embed(image_directory)
    data = load_arrays()
    assert data["ids"].tolist() == ["cats/1.png", "cats/2.png", "dogs/1.png"]
    assert (data["labels"].tolist(), data["classes"].tolist()) == ([0, 0, 1], ["cats", "dogs"])
    assert (data["metric"], data["features"].shape) == ("euclidean", (3, 189))
    assert_allclose(data["features"].mean(axis=0), 0, atol=1e-3)
    assert set(data["features"].std(axis=0).round(3)) == {0, 1}


def test_embed_output_is_read_by_evaluate_and_feedback_improves_map(run_embed, tmp_path, capsys):
    run_embed(
        write_digit_images(tmp_path / "writing", classes=(2, 3, 5, 8), images_per_class=50), "--jobs", 1
    )
    assert (
        main(["evaluate", "writing.npz", "--methods", "auto", "--queries", "20", "--json", "out.json"]) == 0
    )
    report = json.loads(Path("out.json").read_text())["datasets"]["writing"]
    assert (report["items"], report["classes"], report["metric"]) == (200, 4, "euclidean")
    table = capsys.readouterr().out.partition("Mean average precision")[2]
    before, *_, after = map(float, re.search(r"^auto((?: +[\d.]+){5})", table, re.MULTILINE)[1].split())
    assert 0.35 < before < after - 0.2  # chance is 0.25


def test_embed_unusual_file_names_are_preserved(run_embed, tmp_path):
    names = ["A.JPG", "no suffix", "line\nbreak.png", "-=猫 <b>.png", os.fsdecode(b"caf\xe9/1.png")]
    run_embed(write_noise_images(tmp_path / "pets", *names))
    assert sorted(load_arrays()["ids"]) == sorted([*names[:-1], "caf\\xe9/1.png"])
    assert "0 read, 5 unchanged" in run_embed("pets")


def test_embed_invalid_images_are_listed_and_skipped(run_embed, image_directory):
    (image_directory / "cats/cut\x1b[2J.png").write_bytes((image_directory / "cats/1.png").read_bytes()[:200])
    (image_directory / "cats/vast.pgm").write_bytes(b"P5 20000 20000 255 ")
    (image_directory / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (image_directory / "notes.txt").write_text("Photos from May")
    output = run_embed(image_directory)
    assert "Skipped cats/cut\\x1b[2J.png: corrupt" in output
    assert "Skipped cats/vast.pgm: larger than 120 megapixels" in output
    assert "Skipped phone.HEIC: not an image in one of these formats" in output
    assert "3 images: 3 read, 0 unchanged. Skipped 3. Ignored 1 other file." in output


def test_embed_second_run_decodes_only_modified_files(run_embed, image_directory, monkeypatch):
    changed = save_image(make_noise_image(7), image_directory / "cats/3.bmp")
    run_embed(image_directory)
    before = changed.stat()
    while changed.stat().st_ctime_ns == before.st_ctime_ns:
        save_image(make_noise_image(8), changed)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and date, as `cp -p` can
    (image_directory / "cats/1.png").unlink()
    save_image(make_noise_image(9), image_directory / "dogs/2.png")
    assert "4 images: 2 read, 2 unchanged" in run_embed(image_directory)

    monkeypatch.setenv("XDG_CACHE_HOME", str(image_directory.parent / "another cache"))
    assert "4 read" in run_embed(image_directory, "--out", "fresh.npz")
    assert_allclose(load_arrays()["features"], load_arrays("fresh.npz")["features"], atol=1e-3)


def test_embed_other_features_use_separate_cache(run_embed, image_directory):
    run_embed(image_directory)
    assert "3 read" in run_embed(image_directory, "--features", "bmpm")
    assert load_arrays()["features"].shape == (3, 61)


def test_embed_cache_of_release_0_1_is_reused(run_embed, image_directory):
    """Pins the cache's path, schema and file signature."""
    identity = f"(1, {str(image_directory.resolve())!a}, 'descriptors')"
    cache_path = Path(
        "cache/relfeed/pictures", hashlib.sha256(identity.encode()).hexdigest()[:32] + ".sqlite"
    )
    cache_path.parent.mkdir(parents=True)
    status = (image_directory / "cats/1.png").stat()
    signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    with closing(sqlite3.connect(cache_path)) as cache, cache:
        cache.execute("CREATE TABLE vectors (name BLOB PRIMARY KEY, stamp, vector)")
        cache.execute("INSERT INTO vectors VALUES (?, ?, ?)", (b"cats/1.png", signature, bytes(4 * 189)))
    assert "2 read, 1 unchanged" in run_embed(image_directory)


def test_embed_corrupt_cache_error_names_its_path(run_embed, image_directory):
    run_embed(image_directory)
    [cache] = Path("cache").rglob("*.sqlite")
    cache.write_bytes(b"junk" * 100)
    assert f"{cache}: file is not a database. It is safe to delete" in run_embed(image_directory, status=1)


def test_embed_image_duplicate_equals_directory_vector(image_directory):
    embedding = embed_directory(image_directory, DescriptorExtractor("descriptors"))
    duplicate = decode_image(image_directory / "cats/2.png", embedding.extractor.max_side)
    assert_allclose(embedding.embed_image(duplicate), embedding.vectors[1], atol=1e-3)


def test_embed_identical_images_give_zero_features(run_embed, tmp_path):
    for number in range(40):
        save_image(Image.new("RGB", (9 + number % 3, 9), "teal"), tmp_path / f"pets/{number}.png")
    run_embed("pets", "--jobs", 1)
    assert not load_arrays()["features"].any()


@pytest.mark.parametrize("working_directory", [".", "cats"])
def test_embed_inside_image_directory_writes_beside_it(
    run_embed, image_directory, monkeypatch, working_directory
):
    before = sorted(image_directory.rglob("*"))
    monkeypatch.chdir(image_directory / working_directory)
    run_embed(os.path.relpath(image_directory))
    assert sorted(image_directory.rglob("*")) == before
    assert len(load_arrays(image_directory.parent / "pets.npz")["ids"]) == 3


def test_embed_foreign_output_file_is_not_overwritten(run_embed, image_directory):
    run_embed(image_directory)
    np.savez("pets.npz", **load_arrays(), my_notes=[1])
    for path in (Path("pets.npz"), image_directory / "cats/1.png"):
        content = path.read_bytes()
        assert "did not write it" in run_embed(image_directory, "--out", path, status=1)
        assert path.read_bytes() == content


def test_embed_failed_write_preserves_previous_file(run_embed, image_directory):
    run_embed(image_directory)
    content = Path("pets.npz").read_bytes()
    write_noise_images(image_directory, *(f"birds/{number}.png" for number in range(200)))
    run_embed(image_directory, "--out", "warm.npz", "--jobs", 1)
    size_limited_command = [
        "bash",
        "-c",
        'ulimit -f 100; exec "$0" embed pets --features descriptors',
        RELFEED,
    ]
    assert "File too large" in subprocess.run(size_limited_command, capture_output=True, text=True).stderr
    assert Path("pets.npz").read_bytes() == content
    assert sorted(path.name for path in Path().iterdir()) == ["cache", "pets", "pets.npz", "warm.npz"]


def test_embed_invalid_paths_are_named_in_error(run_embed, image_directory):
    Path("empty").mkdir()
    assert "empty contains no readable image" in run_embed("empty", status=1)
    assert "absent is not a directory" in run_embed("absent", status=1)
    assert "absent is not a writable directory" in run_embed(
        image_directory, "--out", "absent/x.npz", status=1
    )


def test_embed_interrupted_parallel_run_is_resumed(run_embed, image_directory, monkeypatch):
    for number in range(1500):
        (image_directory / f"dogs/copy {number}.png").hardlink_to(
            image_directory / f"cats/{1 + number % 2}.png"
        )
    slow = save_image(make_noise_image(0, (1500, 1500)), image_directory / "slow/0.png", compress_level=1)
    for number in range(1, 100):
        slow.with_stem(str(number)).hardlink_to(slow)

    def is_partly_cached():
        for path in Path("cache").rglob("*.sqlite"):
            with suppress(sqlite3.OperationalError), closing(sqlite3.connect(path)) as cache:
                return cache.execute("SELECT count(*) FROM vectors").fetchone()[0] > 400
        return False

    command = [RELFEED, "embed", image_directory, "--features", "descriptors", "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_until(is_partly_cached, 120)
        os.killpg(process.pid, signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert not Path("pets.npz").exists()

    slow.parent.rename("slow")
    assert " 0 unchanged" not in run_embed(image_directory, "--jobs", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(image_directory.parent / "another cache"))
    run_embed(image_directory, "--out", "alone.npz", "--jobs", 1)
    assert_array_equal(load_arrays()["ids"], load_arrays("alone.npz")["ids"])
    assert_allclose(load_arrays()["features"], load_arrays("alone.npz")["features"], atol=1e-2)


def test_embed_without_models_extra_defaults_to_descriptors(image_directory, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["embed", "pets"]) == 0
    assert "Features: colour, edge and texture descriptors" in capsys.readouterr().out
    assert main(["embed", "pets", "--model", "any/name"]) == 1
    assert "relfeed[models]" in capsys.readouterr().err
