"""Searches that survive a restart.

A search's labels are a session in the durable store. A JSON record holds what a session doesn't: the gallery,
the query's name and the uploaded file. When the gallery's vectors change, the labels move to a new session.
"""

import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import relfeed
from relfeed_service.tools.explore import csv_files
from relfeed_service.tools.explore.feedback_loop import FeedbackLoop, Labels
from relfeed_service.tools.explore.gallery import Gallery
from relfeed_service.tools.images import ImageError

_KEY_PATTERN = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")  # the local time of creation, and a random suffix


class SearchNotFoundError(Exception):
    """The gallery has no search with the given key."""


@dataclass(frozen=True)
class SearchRecord:
    key: str
    gallery_source: str
    query_name: str
    is_upload: bool = False
    method: str = "auto"
    session_id: str | None = None
    detached_labels: Labels = field(default_factory=dict)  # of images that are not in the gallery now

    @classmethod
    def from_file(cls, path: Path) -> Self:
        values = json.loads(path.read_bytes())
        keys = ("gallery", "query", "is_upload", "method", "session_id", "detached_labels")
        return cls(path.stem, *(values[key] for key in keys))

    def to_json(self) -> dict[str, object]:
        return {
            "gallery": self.gallery_source,
            "query": self.query_name,
            "is_upload": self.is_upload,
            "method": self.method,
            "session_id": self.session_id,
            "detached_labels": self.detached_labels,
        }


@dataclass(frozen=True)
class Search:
    record: SearchRecord
    loop: FeedbackLoop

    def format_labels_csv(self) -> bytes:
        labels = self.record.detached_labels | self.loop.session.feedback()
        return csv_files.format_labels(self.record.query_name, labels)


class SavedSearches:
    """The searches of one gallery. Not thread-safe."""

    def __init__(
        self, client: relfeed.Client, gallery: Gallery, records_directory: Path, labels_directory: Path
    ) -> None:
        self._client, self._gallery = client, gallery
        self._records_directory, self._labels_directory = records_directory, labels_directory
        self._collection_name = gallery.compute_fingerprint()
        self._loops: dict[str, FeedbackLoop] = {}
        self._import_label_files()
        for record in self.list_records():
            with suppress(relfeed.RelfeedError, ImageError, OSError):  # reported when the search is opened
                self._get_session(record)
        for collection in client.list_collections():
            if collection.name != self._collection_name:
                with suppress(relfeed.FailedPrecondition, relfeed.NotFound):  # in use, or deleted meanwhile
                    collection.delete()

    def list_records(self) -> list[SearchRecord]:
        """Return this gallery's records, newest first."""
        return [record for record in self._read_records() if record.gallery_source == self._gallery.source]

    def count_labels(self, record: SearchRecord) -> int:
        with suppress(relfeed.RelfeedError):
            if record.session_id:
                return self._client.session(record.session_id).info().state.label_count
        return 0

    def create_search(self, query_name: str, upload: bytes | None = None) -> str:
        """Return the key of a new search, from the gallery's image `query_name` or from `upload`."""
        key = time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(4)
        try:
            if upload is not None:
                _write_atomically(self.get_upload_path(key), upload)
            self._create_session(SearchRecord(key, self._gallery.source, query_name, upload is not None), {})
        except Exception:
            with suppress(OSError):
                self.get_upload_path(key).unlink()
            raise
        return key

    def open_search(self, key: str) -> Search:
        record, session = self._get_session(self.get_record(key))
        if key not in self._loops:
            self._loops[key] = FeedbackLoop(session)
        elif self._loops[key].session.id != session.id:
            self._loops[key].replace_session(session)
        return Search(record, self._loops[key])

    def change_method(self, key: str, method: str) -> None:
        """A session's method is fixed, so this moves the labels to a new session."""
        record, session = self._get_session(self.get_record(key))
        self._create_session(replace(record, method=method), session.feedback())

    def delete_search(self, key: str) -> None:
        record = self.get_record(key)
        with suppress(FileNotFoundError, NotADirectoryError):
            self._get_labels_path(key).unlink()
        self._delete_session(record.session_id)
        self.get_upload_path(key).unlink(missing_ok=True)
        self._get_record_path(key).unlink()
        self._loops.pop(key, None)

    def write_label_file(self, search: Search) -> str | None:
        """Update the CSV copy of the labels. Return a warning if that fails."""
        try:
            _write_atomically(self._get_labels_path(search.record.key), search.format_labels_csv())
        except OSError as error:
            cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            return f"Your answer is saved, but not its CSV copy in {self._labels_directory}: {cause}."
        return None

    def get_record(self, key: str) -> SearchRecord:
        with suppress(FileNotFoundError, ValueError, KeyError):
            if _KEY_PATTERN.fullmatch(key):
                record = SearchRecord.from_file(self._get_record_path(key))
                if record.gallery_source == self._gallery.source:
                    return record
        raise SearchNotFoundError(key)

    def get_upload_path(self, key: str) -> Path:
        return self._records_directory / f"{key}.upload"

    def _get_record_path(self, key: str) -> Path:
        return self._records_directory / f"{key}.json"

    def _get_labels_path(self, key: str) -> Path:
        return self._labels_directory / f"labels-{key}.csv"

    def _read_records(self) -> Iterator[SearchRecord]:
        for path in sorted(self._records_directory.glob("*.json"), reverse=True):
            with suppress(FileNotFoundError, ValueError, KeyError):  # the label file restores a corrupt one
                yield SearchRecord.from_file(path)

    def _write_record(self, record: SearchRecord) -> None:
        _write_atomically(self._get_record_path(record.key), json.dumps(record.to_json()).encode())

    def _import_label_files(self) -> None:
        """Create a record for each label file that has none, if most of its images are in the gallery."""
        known_keys = {record.key for record in self._read_records()}
        for path in self._labels_directory.glob("labels-*.csv"):
            key = path.stem.removeprefix("labels-")
            if key not in known_keys and _KEY_PATTERN.fullmatch(key):
                with suppress(OSError, ValueError):
                    query_name, labels = csv_files.read_labels(path)
                    if 2 * len(labels.keys() & self._gallery.indices.keys()) > len(labels):
                        self._write_record(
                            SearchRecord(key, self._gallery.source, query_name, detached_labels=labels)
                        )

    def _get_session(self, record: SearchRecord) -> tuple[SearchRecord, relfeed.Session]:
        """Return the record's session, first moved to the current collection if it is on another."""
        labels: Labels = {}
        with suppress(relfeed.NotFound):  # a session without labels expires
            if record.session_id:
                session = self._client.session(record.session_id)
                if session.info().collection == self._collection_name:
                    return record, session
                labels = session.feedback()
        return self._create_session(record, labels)

    def _create_session(self, record: SearchRecord, labels: Labels) -> tuple[SearchRecord, relfeed.Session]:
        """Create a session with `labels`, save it in `record`, and only then delete the previous session."""
        gallery, labels = self._gallery, record.detached_labels | labels
        query: object = record.query_name if record.query_name in gallery.indices else None
        if record.is_upload:
            query = gallery.embed_upload(self.get_upload_path(record.key))
        session = self._client.create_session(
            self._get_collection(),
            query=query,
            metric=gallery.metric,
            method=record.method,
            feedback={name: grade for name, grade in labels.items() if name in gallery.indices},
        )
        detached_labels = {name: grade for name, grade in labels.items() if name not in gallery.indices}
        new_record = replace(record, session_id=session.id, detached_labels=detached_labels)
        try:
            self._write_record(new_record)
        except OSError:
            session.delete()
            raise
        self._delete_session(record.session_id)
        return new_record, session

    def _delete_session(self, session_id: str | None) -> None:
        with suppress(relfeed.NotFound):
            if session_id:
                self._client.session(session_id).delete()

    def _get_collection(self) -> relfeed.Collection:
        try:
            return self._client.collection(self._collection_name)
        except relfeed.NotFound:
            vectors, names = self._gallery.vectors, self._gallery.names
            return self._client.create_collection(self._collection_name, vectors, names, progress=False)


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".part")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
