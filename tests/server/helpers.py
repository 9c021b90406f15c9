"""Probes, metrics and raw gRPC streams of a running server."""

import os
import subprocess
import threading
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tests.server.http_client import send_request
from tests.servers import RELFEED


def get_probe_status(server, path):
    return send_request(server.admin_address, "GET", path).status


def get_metrics(server):
    """Return the value of each sample, by its name and its label values in sorted order."""
    families = text_string_to_metric_families(
        send_request(server.admin_address, "GET", "/metrics").body.decode()
    )
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}


def get_startup_error(directory, *flags, **variables):
    """Return the one line with which `relfeed serve` exits."""
    defaults = {"XDG_DATA_HOME": str(directory), "XDG_CACHE_HOME": str(directory), "RELFEED_PORT": "0"}
    result = subprocess.run(
        [RELFEED, "serve", *map(str, flags)],
        env=os.environ | defaults | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@contextmanager
def open_idle_streams(channel, path, count, first_messages=()):
    """Yield `count` calls that send `first_messages` and then nothing, without ending their streams."""
    block_ended = threading.Event()

    def generate_messages():
        yield from first_messages
        block_ended.wait()

    calls = [channel.stream_stream(path)(generate_messages()) for _ in range(count)]
    try:
        yield calls
    finally:
        for call in calls:
            call.cancel()
        block_ended.set()
