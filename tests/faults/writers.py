"""Concurrent writers that record what they sent, and what was acknowledged."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import relfeed
from tests.faults.model import WITHDRAWN, CollectionHistory, SessionHistory, Write

_GROUP_COUNT, _GROUP_SIZE = 4, 3  # the writers of a group share a session
_CONTESTED_ITEM_COUNT = 6  # the first items of a session, whose labels every write changes
_SESSION_ITEM_COUNT = 300
_COLLECTION_WRITER_COUNT, _IDS_PER_COLLECTION_WRITER = 2, 12
_COLLECTION_WRITE_DELAY = 0.1
_FAILURE_DELAY = 0.05
_RETRY_TIMEOUT = 180
_UNKNOWN_OUTCOME_ERRORS = (relfeed.Unavailable, relfeed.DeadlineExceeded, relfeed.ResourceExhausted)


class Writers(ExitStack):
    def __init__(self, addresses, seed):
        super().__init__()
        self._seed, self._stop_event, self._count_lock = seed, threading.Event(), threading.Lock()
        self._retrying_client = self.enter_context(
            relfeed.Client(addresses, timeout=_RETRY_TIMEOUT, patience=_RETRY_TIMEOUT)
        )
        self._single_attempt_client = self.enter_context(relfeed.Client(addresses, patience=0))
        self.session_histories, self._futures = [], []
        self._acknowledged_count = self.failed_call_count = 0

    def get_acknowledged_count(self):
        """Also raise the exception of a writer that has failed."""
        for future in self._futures:
            if future.done():
                future.result()
        return self._acknowledged_count

    def start_threads(self):
        rng = random.Random(self._seed)
        vectors = {
            item_id: _make_vector(rng)
            for item_id in range(_COLLECTION_WRITER_COUNT * _IDS_PER_COLLECTION_WRITER + 1)
        }
        self._retrying_client.create_collection("catalog", list(vectors.values()))
        self.collection_history = CollectionHistory("catalog", vectors)
        tasks = [
            partial(
                self._write_collection,
                index,
                self._retrying_client.collection("catalog"),
                self._single_attempt_client.collection("catalog"),
            )
            for index in range(_COLLECTION_WRITER_COUNT)
        ]
        for _ in range(_GROUP_COUNT):
            markers = self._generate_markers(random.Random(rng.random()))
            tasks += [partial(self._write_sessions, threading.Lock(), markers)] * _GROUP_SIZE
        executor = self.enter_context(ThreadPoolExecutor(len(tasks)))
        self.callback(self._stop_event.set)
        self._futures = [executor.submit(task, random.Random(rng.random())) for task in tasks]

    def stop_threads(self):
        self._stop_event.set()
        for future in self._futures:
            future.result()

    def _generate_markers(self, rng):
        """Yield a session and an unused item of it, for each write of a group."""
        while True:
            vectors = [_make_vector(rng) for _ in range(_SESSION_ITEM_COUNT)]
            self._retrying_client.create_session(vectors[:2]).delete()  # it must stay deleted
            session = self._retrying_client.create_session(vectors, query=vectors[0])
            self.session_histories.append(history := SessionHistory(session.id, dict(enumerate(vectors))))
            yield from zip(itertools.repeat(history), range(_CONTESTED_ITEM_COUNT, _SESSION_ITEM_COUNT))

    def _write_sessions(self, lock, markers, rng):
        current_history = None
        while not self._stop_event.is_set():
            with lock:
                history, marker_id = next(markers)
            if history is not current_history:
                current_history, sent_writes = history, []
                retrying_session = _open_session(self._retrying_client, history, rng)
                single_attempt_session = _open_session(self._single_attempt_client, history, rng)
            write = _make_write(marker_id, rng)
            history.writes.append(write)
            sent_writes.append(write)
            self._send_write(single_attempt_session if rng.random() < 0.3 else retrying_session, write, rng)
            if rng.random() < 0.05:  # a late retry, of a write whose labels others have since changed
                self._send_write(retrying_session, rng.choice(sent_writes), rng)

    def _send_write(self, session, write, rng):
        graded = {item_id: answer for item_id, answer in write.answers.items() if answer != WITHDRAWN}
        withdrawn, request_id = write.answers.keys() - graded.keys(), str(write.marker_id)
        try:
            if write.vector:
                session.add_candidates(
                    [write.vector], [write.marker_id], feedback=graded, request_id=request_id
                )
            elif not write.answers:
                session.remove_candidates([write.marker_id], request_id=request_id)
            else:
                submit = session.step if rng.random() < 0.02 else session.submit_feedback
                submit(graded=graded, withdrawn=withdrawn, request_id=request_id)
        except _UNKNOWN_OUTCOME_ERRORS:
            with self._count_lock:
                self.failed_call_count += 1
            time.sleep(_FAILURE_DELAY)
            return
        if not write.is_acknowledged:
            write.acknowledgment_time = time.monotonic()
            with self._count_lock:
                self._acknowledged_count += 1

    def _write_collection(self, index, retrying_collection, single_attempt_collection, rng):
        own_ids = range(index * _IDS_PER_COLLECTION_WRITER, (index + 1) * _IDS_PER_COLLECTION_WRITER)
        history, sent_writes = self.collection_history, []
        while not self._stop_event.wait(_COLLECTION_WRITE_DELAY):
            existing_ids = [item_id for item_id in own_ids if item_id in history.vectors]
            if len(existing_ids) > 2 and rng.random() < 0.4:
                changes = dict.fromkeys(rng.sample(existing_ids, 2))
            else:
                changes = {item_id: _make_vector(rng) for item_id in rng.sample(own_ids, 3)}
            sent_writes.append((changes, f"{index}/{len(sent_writes)}"))
            with suppress(*_UNKNOWN_OUTCOME_ERRORS):
                _send_changes(single_attempt_collection, *sent_writes[-1])
            _send_changes(retrying_collection, *sent_writes[-1])
            with self._count_lock:
                history.record_write(changes)
                self._acknowledged_count += 1
            if rng.random() < 0.2:
                _send_changes(retrying_collection, *rng.choice(sent_writes[-20:]))


def _send_changes(collection, changes, request_id):
    if None in changes.values():
        collection.remove_items(list(changes), request_id=request_id)
    else:
        collection.upsert_items(list(changes.values()), list(changes), request_id=request_id)


def _open_session(client, history, rng):
    """Use a random channel, so that a group writes through several workers at once."""
    session = client.session(history.session_id)
    session._channel.channel_index = rng.randrange(1000)
    return session


def _make_write(marker_id, rng):
    if rng.random() < 0.02:
        return Write(marker_id, {}, time.monotonic())
    is_addition = rng.random() < 0.02
    marker_id += _SESSION_ITEM_COUNT * is_addition
    choices = [rng.random(), rng.random(), None, 0.0, 1.0] + ([] if is_addition else [WITHDRAWN])
    answers = {item_id: rng.choice(choices) for item_id in rng.sample(range(_CONTESTED_ITEM_COUNT), 2)}
    answers[marker_id] = rng.random()
    return Write(marker_id, answers, time.monotonic(), _make_vector(rng) if is_addition else None)


def _make_vector(rng):
    return [rng.randrange(1, 1 << 16) / 256 for _ in range(4)]  # exact in any precision
