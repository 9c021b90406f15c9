"""A server whose data directory is full, corrupt or deleted, and the erasure of its files."""

import os
import shutil
import time
from contextlib import closing

import numpy as np
import pytest

import relfeed
from relfeed_service.storage.sqlite_files import WriteLock
from tests.faults.deployment import is_serving
from tests.faults.disk import SmallDisk
from tests.servers import Server, wait_until
from tests.stored_files import read_stored_files


def find_files(directory, patterns):
    """Return the paths of the files that contain any of the byte strings."""
    contents = read_stored_files(directory)
    return {path for path, content in contents.items() if any(pattern in content for pattern in patterns)}


def test_delete_on_full_disk_succeeds_and_frees_space(tmp_path, vectors):
    def fill_disk():
        """Without the lock, this could take the reserve while a background checkpoint has released it."""
        with closing(WriteLock(disk.path / "relfeed.db")) as lock, lock.hold_lock():
            disk.consume_free_space()

    large_vectors = np.random.default_rng(0).standard_normal((3000, 1000), np.float32)
    with SmallDisk(tmp_path / "disk", 96 << 20) as disk:
        server = Server(tmp_path / "server", "--data-dir", disk.mount_path)
        server.command_prefix = disk.enter_command
        with server, relfeed.Client(server.address, patience=0) as client:
            session, large_session = client.create_session(vectors), client.create_session(large_vectors)
            collection = client.create_collection("items", large_vectors)
            small_session, labels = client.create_session(vectors), {}
            with pytest.raises(relfeed.ResourceExhausted) as caught:
                for index in range(10_000):
                    fill_disk()
                    session.submit_feedback(graded={index % 200: index / 10_000})
                    labels[index % 200] = index / 10_000
            assert caught.value.reason == "STORE_FULL"
            wait_until(lambda: fill_disk() or not is_serving(server))
            assert session.feedback() == labels
            assert large_session.rank().ids

            fill_disk()
            large_session.delete()
            server.stop()  # removes the WAL and its index, which the next start must create

        for path in disk.path.glob("cache.db*"):
            path.unlink()
        fill_disk()
        with server, relfeed.Client(server.address, patience=0) as client:
            session = client.session(session.id)
            for record in (client.session(small_session.id), client.collection(collection.name)):
                fill_disk()
                record.delete()
            wait_until(lambda: disk.free_bytes > large_vectors.nbytes // 2 and is_serving(server))
            session.submit_feedback([0])
            assert [info.id for info in client.list_sessions()] == [session.id]


@pytest.mark.parametrize("removal", ["delete", "expiry"])
def test_removed_session_is_erased_from_every_file(tmp_path, removal):
    vectors = np.random.default_rng(0).standard_normal((1200, 4000), np.float32)  # large enough for a file
    ids = [os.urandom(8).hex() for _ in vectors]
    patterns = [*(item_id.encode() for item_id in ids[::100]), *(row[:4].tobytes() for row in vectors[::100])]
    with Server(tmp_path) as server, relfeed.Client(server.address) as client:
        other_session = client.create_session(np.eye(8))
        session = client.create_session(
            vectors, ids, query=ids[0], idle_timeout=10 if removal == "expiry" else None
        )
        session.step(ids[:300:100], ids[300::100])
        assert len(find_files(tmp_path, patterns)) >= 2
        other_session.step([1])
        if removal == "delete":
            session.delete()
        wait_until(lambda: time.sleep(1) or not find_files(tmp_path, patterns), 65)
        assert other_session.feedback() == {1: 1.0}


def test_write_into_deleted_directory_fails(tmp_path, vectors):
    with Server(tmp_path) as server, relfeed.Client(server.address, patience=0) as client:
        session = client.create_session(vectors)
        with server.keep_paused():  # or its maintenance could recreate a cache file
            shutil.rmtree(tmp_path / "data")
        with pytest.raises(relfeed.Unavailable, match="deleted or replaced"):
            session.submit_feedback([1])
        wait_until(lambda: not is_serving(server))


def test_corrupt_cache_affects_no_call(tmp_path, vectors):
    def corrupt_cache():
        for path in (tmp_path / "data").glob("cache.db*"):
            if not path.name.endswith("-shm"):
                with path.open("r+b") as file:
                    file.write(b"x" * max(path.stat().st_size, 4096))

    with Server(tmp_path, "--workers", 2) as server:
        with relfeed.Client(server.address, patience=0) as client:
            session, deleted_session = (client.create_session(vectors, query=0) for _ in range(2))
            ranking = session.step([1]).ranking.ids
            with server.keep_paused():  # or it could delete the second file on finding the first corrupt
                corrupt_cache()
            deleted_session.delete()
            assert client.create_session(vectors, query=0).step([1]).ranking.ids == ranking
            assert is_serving(server)
        server.stop()
        corrupt_cache()
        server.start()
        with relfeed.Client(server.address) as client:
            assert client.session(session.id).rank().ids == ranking
