"""The file of an exported session.

Format 2 is the line `relfeed session 2`, length-prefixed CreateSessionRequest messages, and the SHA-256 of
all preceding bytes. Format 1 has no checksum, and is only read.
"""

import hashlib
import io
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from google.protobuf import proto
from google.protobuf.message import DecodeError

from relfeed.errors import InvalidArgument
from relfeed.v1 import relfeed_pb2 as pb

_FORMAT_VERSION = 2
_HEADER = b"relfeed session %d\n" % _FORMAT_VERSION
_HEADER_PATTERN = re.compile(rb"relfeed session ([1-9][0-9]*)")
_MAX_MESSAGE_BYTES = 64 << 20  # the server's limit, so a larger length prefix is corrupt


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class _Serializer:
    """Serializes one export's messages in order, with the header before the first."""

    def __init__(self) -> None:
        self._checksum, self._prefix = hashlib.sha256(), _HEADER

    def serialize_message(self, message: pb.CreateSessionRequest) -> bytes:
        """Return the message's bytes. The checksum follows the last, which has `more` unset."""
        buffer = io.BytesIO()
        buffer.write(self._prefix)
        self._prefix = b""
        proto.serialize_length_prefixed(message, buffer)
        self._checksum.update(buffer.getvalue())
        return buffer.getvalue() + (b"" if message.more else self._checksum.digest())


class _ChecksumReader:
    def __init__(self, file: _Readable) -> None:
        self._file, self.checksum = file, hashlib.sha256()

    def read(self, size: int) -> bytes:
        data = self._file.read(min(size, _MAX_MESSAGE_BYTES))
        self.checksum.update(data)
        return data


def serialize_messages(messages: Iterable[pb.CreateSessionRequest]) -> Iterator[bytes]:
    """Yield the bytes of an export."""
    return map(_Serializer().serialize_message, messages)


@contextmanager
def open_writer(path: Path) -> Iterator[Callable[[int, pb.ExportSessionResponse], None]]:
    """Yield a function that writes a response, given its index. Index 0 restarts the file.

    Only a complete file replaces `path`. It has mode 0600, like the store that it comes from.
    """
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".relfeed-", delete_on_close=False) as file:
        serializer = _Serializer()

        def write_response(index: int, response: pb.ExportSessionResponse) -> None:
            nonlocal serializer
            if index == 0:
                serializer = _Serializer()
                file.seek(0)
                file.truncate()
            file.write(serializer.serialize_message(response.part))

        yield write_response
        file.flush()
        os.fsync(file.fileno())
        file.close()
        Path(file.name).replace(path)
    if os.name == "posix":  # the rename must be durable before the caller deletes the session
        directory_descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)


def verify_file(path: Path) -> None:
    """Raise InvalidArgument unless `path` is a complete, intact export."""
    for _ in read_messages(path):
        pass


def read_messages(path: Path) -> Iterator[pb.CreateSessionRequest]:
    with path.open("rb") as file:
        yield from parse_stream(file, str(path))


def parse_stream(file: _Readable, name: str) -> Iterator[pb.CreateSessionRequest]:
    """Yield an export's messages. The checksum is verified before the last, which completes an import."""
    reader: Any = _ChecksumReader(file)
    version = _read_format_version(reader, name)
    while True:
        try:
            message = proto.parse_length_prefixed(pb.CreateSessionRequest, reader)
        except DecodeError, ValueError:
            message = None
        if message is None or not message.more:
            break
        yield message
    expected_trailer = reader.checksum.digest() if version > 1 else b""
    if message is None or file.read(len(expected_trailer) + 1) != expected_trailer:
        raise InvalidArgument(f"{name} is truncated or corrupt: export the session again", "DAMAGED_DATA")
    yield message


def _read_format_version(reader: _ChecksumReader, name: str) -> int:
    line = b"".join(islice(iter(lambda: reader.read(1), b"\n"), 2 * len(_HEADER)))
    if not (header := _HEADER_PATTERN.fullmatch(line)):
        raise InvalidArgument(f"{name} is not an exported relfeed session")
    if (version := int(header[1])) > _FORMAT_VERSION:
        raise InvalidArgument(
            f"{name} is an export of format {version}, from a newer release of relfeed; this release reads "
            f"formats 1 to {_FORMAT_VERSION}. Upgrade relfeed to import it",
            "NEWER_FORMAT",
        )
    return version
