"""`relfeed embed` with descriptors, beside plain Pillow decoding of the same directories.

Each time is the best of two runs of a whole command, start-up included. CPU counts child processes too.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.servers import RELFEED

DECODE_SCRIPT = """
import pathlib, sys
from PIL import Image
for path in pathlib.Path(sys.argv[1]).glob("*/*"):
    Image.open(path).convert("RGB")
"""
IMAGE_SETS = {  # size, suffix, file count, and count of distinct files
    "12-megapixel JPEGs": ((4000, 3000), "jpg", 32, 2),
    "384 x 256 JPEGs": ((384, 256), "jpg", 1500, 100),
    "32 x 32 PNGs": ((32, 32), "png", 10_000, 500),
}


def write_images(directory, size, suffix, file_count, distinct_count):
    """Crops of two photographs, with a camera's noise."""
    rng = np.random.default_rng(0)
    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for index in range(file_count):
        path = directory / str(index % 2) / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= distinct_count:
            path.hardlink_to(path.with_stem(str(index % distinct_count)))
            continue
        left, top = rng.integers(0, (240, 127))
        pixels = np.asarray(photos[index % 2].resize(size, box=(left, top, left + 400, top + 300)))
        noisy = pixels + rng.integers(-6, 7, (*pixels.shape[:2], 1), np.int16)
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def time_command(command, cache):
    def get_cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    wall, initial_cpu_seconds = time.perf_counter(), get_cpu_seconds()
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - wall, get_cpu_seconds() - initial_cpu_seconds


def time_commands(temporary_directory, image_set):
    directory = temporary_directory / "images"
    write_images(directory, *image_set)
    embed = [
        RELFEED,
        "embed",
        directory,
        "--features",
        "descriptors",
        "--out",
        temporary_directory / "out.npz",
    ]
    commands = [  # each with its cache name; the last reuses the cache of the previous one
        ([sys.executable, "-c", DECODE_SCRIPT, directory], "none"),
        ([*embed, "--jobs", "1"], "one"),
        (embed, "all"),
        (embed, "all"),
    ]
    runs = [
        [time_command(command, temporary_directory / f"{cache}{run}") for command, cache in commands]
        for run in range(2)
    ]
    return np.min(runs, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fraction", type=float, default=1, help="of the files of each set")
    fraction = parser.parse_args().fraction
    print(f"Seconds of wall clock (and of CPU), on {os.cpu_count()} cores\n")
    print("| Images | Pillow, decoding only | `embed --jobs 1` | `embed` | `embed` again |")
    print("|---|---|---|---|---|")
    for title, (size, suffix, file_count, distinct_count) in IMAGE_SETS.items():
        image_set = size, suffix, max(round(fraction * file_count), 1), distinct_count
        with tempfile.TemporaryDirectory() as temporary_directory:
            cells = [
                f"{wall:.2f} ({cpu:.2f})" for wall, cpu in time_commands(Path(temporary_directory), image_set)
            ]
        print(f"| {title}, {image_set[2]:,} files | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
