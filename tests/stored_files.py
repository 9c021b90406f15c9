"""Searches the files of a running server."""

from contextlib import suppress


def read_stored_files(directory):
    """Return the content of each file under `directory`, by path.

    A WAL is read before its database, so a concurrent checkpoint can't move data past the reader.
    """
    contents = {}
    for path in sorted(directory.rglob("*"), reverse=True):
        with suppress(FileNotFoundError, IsADirectoryError):
            contents[path] = path.read_bytes()
    return contents
