import os
from contextlib import closing

import pytest

from relfeed_service.storage.redis import open_redis
from relfeed_service.storage.sqlite import SqliteStore
from tests.servers import Redis


@pytest.fixture(scope="module", params=["sqlite", "redis", "cluster", "valkey"])
def open_store(request, tmp_path_factory):
    """A function that opens another connection to the same store."""
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "sqlite":
        yield lambda: SqliteStore(directory / "store.db")
    elif request.param == "valkey":
        with Redis(directory, binary="valkey-server") as valkey:
            yield lambda: open_redis(valkey.url)
    else:
        server = request.getfixturevalue("redis_server" if request.param == "redis" else "redis_cluster")
        yield lambda: open_redis(server.url)


@pytest.fixture
def store(open_store):
    with closing(open_store()) as opened_store:
        yield opened_store


@pytest.fixture
def key():
    return os.urandom(8).hex()
