import os
from unittest import mock

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

import relfeed
from tests.servers import Redis, RedisCluster, Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# Hypothesis also draws constants from the project's imported modules, which depend on the earlier tests.
mock.patch("hypothesis.internal.conjecture.providers.is_local_module_file", lambda path: False).start()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A SQLite server that all tests share."""
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def client(server):
    with relfeed.Client(server.address) as client:
        yield client


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(scope="session")
def redis_cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
