import os

import pytest

from relfeed_service.tools.images.file_listing import get_class_names, list_files
from tests.tools.images.samples import write_noise_images


def test_list_files_hidden_and_special_files_are_omitted(tmp_path):
    write_noise_images(tmp_path, "b.png", "a/b/c.png", "._b.png", ".thumbnails/b.png", "@eaDir/b.png")
    os.mkfifo(tmp_path / "pipe.png")
    signatures, errors = list_files(tmp_path)
    assert (list(signatures), errors) == (["a/b/c.png", "b.png"], {})


def test_list_files_symlinks_are_followed_once_without_cycles(tmp_path):
    directory = write_noise_images(tmp_path / "images", "cats/1.png")
    outside = write_noise_images(tmp_path / "outside", "dogs/1.png", "other.png")
    links = {
        "alias": directory / "cats",
        "cats/up": tmp_path,
        "dogs": outside / "dogs",
        "dogs/back": directory,
        "hounds": outside / "dogs",
        "linked.png": outside / "other.png",
        "lost.png": outside / "gone.png",
    }
    for name, target in links.items():
        (directory / name).symlink_to(target)
    signatures, errors = list_files(directory)
    assert list(signatures) == ["cats/1.png", "dogs/1.png", "linked.png"]
    assert errors == {"lost.png": "No such file or directory"}


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["cats/1", "cats/old/2", "dogs/1"], ["cats", "cats", "dogs"]),
        (["unzipped/all/cats/1", "unzipped/all/dogs/1"], ["cats", "dogs"]),
        (["1", "cats/1"], [".", "cats"]),
        (["1", "2"], [".", "."]),
    ],
)
def test_get_class_names_returns_first_differing_subdirectory(names, classes):
    assert get_class_names(names) == classes
