"""Lists the files of an image directory. A file's name is its relative path, with forward slashes."""

import os
from collections.abc import Sequence
from pathlib import Path

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif", ".jxl", ".jp2", ".psd", ".svg"),
    *(".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
_HIDDEN_PREFIXES = (".", "@eaDir")  # thumbnails and metadata of operating systems
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


def list_files(directory: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return, by name, each file's signature and the error message of each unreadable entry.

    A signature changes when the file does. Symbolic links are followed, unless the target is inside a
    listed directory or contains one.
    """
    signatures, errors = {}, {}
    roots, prefix_queue = [directory.resolve()], [""]
    for prefix in prefix_queue:
        try:
            with os.scandir(directory / prefix) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            errors[prefix or "."] = str(error.strerror)
            continue
        for entry in entries:
            name = prefix + entry.name
            if entry.name.startswith(_HIDDEN_PREFIXES):
                continue
            try:
                status = entry.stat()
            except OSError as error:
                errors[name] = str(error.strerror)
                continue
            if entry.is_file():
                signatures[name] = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            elif entry.is_dir():
                if entry.is_symlink():
                    target = Path(entry).resolve()
                    if any(target.is_relative_to(root) or root.is_relative_to(target) for root in roots):
                        continue
                    roots.append(target)
                prefix_queue.append(name + "/")
    return dict(sorted(signatures.items())), errors


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def escape_invalid_utf8(name: str) -> str:
    """Return `name` with each byte that is not UTF-8 written as \\xNN."""
    return os.fsencode(name).decode(errors="backslashreplace")


def escape_for_terminal(text: str) -> str:
    """Return `text` with control characters and invalid UTF-8 written as \\xNN."""
    return escape_invalid_utf8(text).translate(_CONTROL_ESCAPES)


def get_class_names(names: Sequence[str]) -> list[str]:
    """Return each file's first subdirectory below the common prefix of `names`, or "." if it has none."""
    parents = [name.split("/")[:-1] for name in names]
    common_depth = next(
        (depth for depth, parts in enumerate(zip(*parents, strict=False)) if len(set(parts)) > 1),
        min(map(len, parents)),
    )
    return [parts[common_depth] if len(parts) > common_depth else "." for parts in parents]
