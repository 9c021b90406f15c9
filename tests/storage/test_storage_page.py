"""The commands in docs/storage.md run as written."""

import shlex
import subprocess
from contextlib import closing

import pytest

from relfeed_service.storage.redis import open_redis
from relfeed_service.storage.sqlite import SqliteStore
from tests.doc_examples import extract_code_blocks
from tests.servers import RELFEED, Process, Redis, find_executable, wait_until
from tests.storage.logs import append_entries


@pytest.fixture(scope="module")
def commands(server):
    """The arguments of each command, by the name of its executable."""
    arguments_by_name = {}
    for line in "".join(extract_code_blocks("docs/storage.md", "sh", server)).splitlines():
        name, *arguments = shlex.split(line)
        arguments_by_name.setdefault(name, []).append(arguments)
    assert arguments_by_name.keys() == {"redis-server", "redis-cli", "relfeed"}
    return arguments_by_name


def test_redis_commands_give_durable_store_and_erase_deleted_data(commands, tmp_path):
    def has_secret():
        return not subprocess.run(["grep", "-rq", "secret-vector", tmp_path / "redis"]).returncode

    with (
        Redis(tmp_path / "redis", *commands["redis-server"][0], durable=False) as redis,
        closing(open_redis(redis.url)) as store,
    ):
        store.put_blobs("key", {"vectors": b"secret-vector"}, 100)
        store.delete_record("key")
        assert has_secret()
        rewriter = Process(tmp_path / "rewriter")
        rewriter.spawn_process(
            [find_executable("redis-cli"), "-p", str(redis.port), *commands["redis-cli"][0]]
        )
        try:
            wait_until(lambda: not has_secret())
        finally:
            rewriter.kill()


def test_backup_commands_copy_store(commands, tmp_path):
    (tmp_path / "data").mkdir()
    with closing(SqliteStore(tmp_path / "data/relfeed.db")) as store:
        entries, _ = append_entries(store, "key", 2)
        for arguments in commands["relfeed"]:
            subprocess.run([RELFEED, *arguments], cwd=tmp_path, check=True)
    with closing(SqliteStore(tmp_path / "restored/relfeed.db")) as store:
        assert store.read_log("key").entries == entries
