import pytest

from tests.client.helpers import open_client


@pytest.fixture(params=["sync grpc", "async grpc", "sync in process", "async in process"])
def any_client(request):
    target = request.getfixturevalue("server").address if request.param.endswith("grpc") else ":memory:"
    with open_client(request.param.startswith("async"), target) as client:
        yield client


@pytest.fixture(scope="module")
def memory_client():
    with open_client(False, ":memory:") as client:
        yield client
