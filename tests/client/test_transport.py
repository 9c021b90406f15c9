import os
import socket

import pytest

import relfeed
from relfeed._grpc_transport import is_local_address
from tests.client.helpers import run_python

FORK_PRELUDE = """
import asyncio, os, signal, sys, threading, warnings
import relfeed

warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads

def run_in_child(function):
    if process_id := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    signal.alarm(30)
    try:
        function()
    except relfeed.RelfeedError as error:
        print(error.reason, flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1:50051",
        "127.8.0.1",
        "LocalHost:1",
        "localhost.:1",
        "[::1]:1",
        "[::ffff:127.0.0.1]:1",
        "0.0.0.0:1",
        "dns:///localhost:1",
        "ipv4:127.0.0.1:1",
        "ipv6:[::1]:1",
        "unix:relfeed.sock",
    ],
)
def test_is_local_address_accepts_loopback(address):
    assert is_local_address(address)


@pytest.mark.parametrize(
    "address", ["192.0.2.1:1", "localhost.example:1", "dns://localhost/relfeed.example:1", ":1"]
)
def test_client_with_api_key_and_remote_plaintext_target_raises(address):
    with pytest.raises(relfeed.InvalidArgument, match="unencrypted"):
        relfeed.Client(address, api_key="secret")


def test_client_on_loopback_ignores_proxy_variables(server):
    code = """
import asyncio, sys, relfeed

async def list_sessions(target):
    async with relfeed.AsyncClient(target, timeout=10) as client:
        await client.list_sessions()

for target in sys.argv[1:]:
    relfeed.Client(target, timeout=10).list_sessions()
    asyncio.run(list_sessions(target))
"""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy_url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        variables = dict.fromkeys(["grpc_proxy", "https_proxy", "http_proxy"], proxy_url)
        variables |= {"no_proxy": "", "no_grpc_proxy": ""}
        run_python(code, server.address, f"localhost:{server.port}", env=os.environ | variables)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_client_forked_while_other_threads_call_works_in_both_processes(server):
    code = """
client = relfeed.Client(sys.argv[1])
session, stop = client.create_session([[1, 0], [0, 1]]), threading.Event()

def call_until_stopped():
    while not stop.is_set():
        session.info()

threads = [threading.Thread(target=call_until_stopped) for _ in range(2)]
for thread in threads:
    thread.start()
print({run_in_child(lambda: (session.info(), client.close())) for _ in range(40)})
print(all(thread.is_alive() for thread in threads))
stop.set()
"""
    assert run_python(FORK_PRELUDE + code, server.address).split() == ["{0}", "True"]


def test_client_forked_during_long_call_raises_in_child():
    code = """
import contextlib, socket
from relfeed import _fork

_fork._DRAIN_TIMEOUT_SECONDS = 0.1
silent_server = socket.create_server(("127.0.0.1", 0))
client = relfeed.Client(f"127.0.0.1:{silent_server.getsockname()[1]}", patience=0)

def call_silent_server():
    with contextlib.suppress(relfeed.RelfeedError):
        client.list_sessions()

threading.Thread(target=call_silent_server).start()
with silent_server, silent_server.accept()[0]:
    print(run_in_child(client.list_sessions))
"""
    assert run_python(FORK_PRELUDE + code).split() == ["FORKED", "0"]


def test_async_client_forked_while_connected_raises_in_child(server):
    code = """
client = relfeed.AsyncClient(sys.argv[1])
print(run_in_child(lambda: asyncio.run(client.list_sessions())), flush=True)
asyncio.run(client.list_sessions())
print(run_in_child(lambda: asyncio.run(client.list_sessions())))
"""
    assert run_python(FORK_PRELUDE + code, server.address).split() == ["0", "FORKED", "0"]


def test_in_process_client_after_fork_raises_in_child_and_works_in_parent():
    code = """
with relfeed.Client(":memory:") as client:
    session = client.create_session([[1, 0], [0, 1]])
    run_in_child(session.info)
    run_in_child(client.close)
    print(session.submit_feedback(0).label_count)
"""
    assert run_python(FORK_PRELUDE + code).split() == ["FORKED", "1"]


def test_in_process_client_without_server_extra_names_it():
    code = """
import sys
sys.modules.update(dict.fromkeys(["scipy", "sklearn", "platformdirs", "redis"]))
import relfeed
assert "relfeed_service" not in sys.modules
try:
    relfeed.Client(":memory:")
except ImportError as error:
    print(error)
"""
    assert 'pip install ".[server]"' in run_python(code)


@pytest.mark.parametrize("client_type", [relfeed.Client, relfeed.AsyncClient])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"target": "http://127.0.0.1:1"}, "host:port"),
        ({"target": []}, "host:port"),
        ({"target": ":memory:", "data_directory": "unused"}, "not both"),
        ({"target": ":memory:", "api_key": "secret"}, "not to an in-process client"),
        ({"data_directory": ""}, "must not be empty"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_client_with_invalid_argument_raises(client_type, arguments, cause):
    with pytest.raises(relfeed.InvalidArgument, match=cause):
        client_type(**arguments)


def test_client_after_close_raises(any_client):
    any_client.list_collections()
    any_client.close()
    with pytest.raises(relfeed.InvalidArgument, match="closed"):
        any_client.list_collections()
