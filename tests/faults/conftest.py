import numpy as np
import pytest

from tests.faults.proxy import Proxy
from tests.servers import Redis


@pytest.fixture(scope="session")
def vectors():
    return np.random.default_rng(0).standard_normal((200, 8), np.float32)


@pytest.fixture(scope="module")
def private_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture(scope="module")
def redis_proxy(private_redis):
    """A proxy in front of Redis. Its `url` has a long timeout, so a server waits for held requests."""
    with Proxy(private_redis.port) as proxy:
        proxy.url = f"redis://{proxy.address}?socket_timeout=120"
        yield proxy
