import pytest

from tests.client.helpers import open_client
from tests.servers import Server


@pytest.fixture(scope="session")
def server_on_redis(tmp_path_factory, redis_server):
    with Server(tmp_path_factory.mktemp("server"), "--redis-url", redis_server.url) as server:
        yield server


@pytest.fixture(params=["sync on sqlite", "async on redis"])
def any_client(request):
    is_async = request.param.startswith("async")
    server = request.getfixturevalue("server_on_redis" if is_async else "server")
    with open_client(is_async, server.address) as client:
        yield client
