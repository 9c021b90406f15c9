"""Helpers for the tests of the SDK."""

import asyncio
import inspect
import subprocess
import sys
from contextlib import contextmanager

import relfeed
from tests.servers import ROOT


class SyncAdapter:
    """Calls a handle of the async SDK from a synchronous test."""

    def __init__(self, handle, runner):
        self._handle, self._runner = handle, runner

    def __getattr__(self, name):
        attribute = getattr(self._handle, name)
        if not callable(attribute):
            return attribute

        def call_method(*args, **kwargs):
            result = attribute(
                *map(_unwrap_handle, args), **{k: _unwrap_handle(v) for k, v in kwargs.items()}
            )
            result = self._runner.run(result) if inspect.iscoroutine(result) else result
            is_handle = isinstance(result, relfeed.AsyncSession | relfeed.AsyncCollection)
            return SyncAdapter(result, self._runner) if is_handle else result

        return call_method


def _unwrap_handle(value):
    return value._handle if isinstance(value, SyncAdapter) else value


@contextmanager
def open_client(is_async, *args, **kwargs):
    """Yield a Client, or an AsyncClient behind a SyncAdapter."""
    with asyncio.Runner() as runner:
        client = (
            SyncAdapter(relfeed.AsyncClient(*args, **kwargs), runner)
            if is_async
            else relfeed.Client(*args, **kwargs)
        )
        try:
            yield client
        finally:
            client.close()


def observe_calls(client, before_call=lambda call: None):
    """Return a list of a sync client's future (RPC name, response) pairs. `before_call` precedes each."""
    transport, responses = client._channel.transport, []
    send_request = transport.send_request

    def send_observed_request(call, *args):
        before_call(call)
        responses.append((call.name, send_request(call, *args)))
        return responses[-1][1]

    transport.send_request = send_observed_request
    return responses


def run_python(code, *arguments, **options):
    """Run `code` in a new interpreter, and return its standard output."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, text=True, timeout=300, **options)
