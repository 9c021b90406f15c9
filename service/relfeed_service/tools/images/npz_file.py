"""Writes the .npz file that `relfeed evaluate` reads."""

import os
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from relfeed_service.tools.images import ImageError
from relfeed_service.tools.images.embedding import DirectoryEmbedding
from relfeed_service.tools.images.file_listing import escape_invalid_utf8, get_class_names

_ARCHIVE_COMMENT = b"written by relfeed embed"  # NumPy drops it when a user saves over the file


def get_default_path(image_directory: Path) -> Path:
    """Return NAME.npz in the working directory, or beside `image_directory` if that contains it."""
    resolved = image_directory.resolve()
    file_name = f"{resolved.name or 'pictures'}.npz"
    return resolved.parent / file_name if Path.cwd().is_relative_to(resolved) else Path(file_name)


def check_writable(path: Path) -> None:
    if os.path.lexists(path) and not _has_archive_comment(path):
        raise ImageError(f"{path} exists, and relfeed embed did not write it. Name another file with --out")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ImageError(f"{path.parent} is not a writable directory. Name another file with --out")


def write_embedding(path: Path, embedding: DirectoryEmbedding) -> list[str]:
    """Write `embedding` to `path` atomically, and return the class names."""
    ids = [escape_invalid_utf8(name) for name in embedding.names]
    classes, labels = np.unique(get_class_names(ids), return_inverse=True)
    with tempfile.TemporaryDirectory(prefix=".relfeed-", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, "embedding.npz")
        metric = embedding.extractor.metric
        np.savez(
            temporary_path, features=embedding.vectors, labels=labels, classes=classes, metric=metric, ids=ids
        )
        with temporary_path.open("r+b") as file:
            with zipfile.ZipFile(file, "a") as archive:
                archive.comment = _ARCHIVE_COMMENT
            os.fsync(file.fileno())
        check_writable(path)  # again, because embedding may have taken hours
        temporary_path.replace(path)
    return list(classes)


def _has_archive_comment(path: Path) -> bool:
    if path.is_file():
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.comment == _ARCHIVE_COMMENT
    return False
