"""The SQLite store on a full disk. The scenario runs in a process that has the small disk mounted."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from relfeed_service.domain.errors import ErrorReason
from relfeed_service.storage.sqlite import SqliteCacheStore, SqliteStore
from tests.faults.disk import SmallDisk, consume_free_space
from tests.servers import ROOT, wait_until
from tests.storage.logs import expect_error

BLOB_BYTES = 2 << 20
BLOB_NAMES = [str(index) for index in range(15)]


def test_delete_succeeds_when_disk_fills_before_checkpoint(tmp_path):
    with SmallDisk(tmp_path, 256 << 20) as disk:
        command = [
            *disk.enter_command,
            f"--wd={ROOT}",
            sys.executable,
            "-m",
            "tests.storage.test_sqlite_full_disk",
        ]
        subprocess.run([*command, disk.mount_path], check=True, timeout=120)


def run_scenario(directory):
    with (
        closing(SqliteStore(directory / "relfeed.db")) as store,
        closing(SqliteCacheStore(directory / "cache.db")) as cache,
    ):
        for name in BLOB_NAMES:
            store.put_blobs("key", {name: os.urandom(BLOB_BYTES)}, 1000)
        store.put_blobs("kept", {"blob": b"data"}, 1000)
        cache.put_blobs("key", {"blob": bytes(BLOB_BYTES)}, 1000)
        assert (directory / "relfeed.db").stat().st_size < BLOB_BYTES

        consume_free_space(directory)
        for call in (store.check_health, lambda: store.put_blobs("other", {"blob": bytes(BLOB_BYTES)}, 1000)):
            with expect_error(ErrorReason.STORE_FULL):
                call()
        for delete in (
            lambda: cache.delete_record("key"),
            lambda: store.add_member("pending", "key", 0),
            lambda: store.swap_blobs("key", {"0": (b"", bytes(BLOB_BYTES))}),
            lambda: store.delete_blobs("key", BLOB_NAMES[:5]),
            lambda: store.delete_record("key"),
        ):
            consume_free_space(directory)
            assert delete()
        consume_free_space(directory)
        wait_until(lambda: store.run_maintenance() or shutil.disk_usage(directory).free > 5 * BLOB_BYTES, 30)
        store.check_health()
        assert store.get_blobs("kept", ["blob"]) == [b"data"]
        assert cache.get_blobs("key", ["blob"]) == [None]


if __name__ == "__main__":
    run_scenario(Path(sys.argv[1]))
