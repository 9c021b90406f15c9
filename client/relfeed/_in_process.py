"""The transport to a service that runs in the caller's process."""

import asyncio
import os
import time
import weakref
from pathlib import Path
from typing import Any

from relfeed._transport import RpcCall
from relfeed.errors import FailedPrecondition, InvalidArgument


class InProcessTransport:
    replica_count = 1

    def __init__(self, data_directory: Path | None) -> None:
        """Start the service on a durable store in `data_directory`, or in memory if that is None."""
        try:
            from relfeed_service.server import in_process
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"{error}. An in-process client requires relfeed[server]: "
                'in a clone, pip install ".[server]"',
                name=error.name,
            ) from error
        self._server = in_process.InProcessServer(data_directory)
        self._deadline_type = in_process.Deadline
        self._process_id = os.getpid()
        self._finalizer = weakref.finalize(self, _close_server, self._server, self._process_id)

    def send_request(self, call: RpcCall, channel_index: int, timeout: float) -> Any:
        return self._invoke_rpc(call, self._deadline_type(time.monotonic() + timeout))

    async def send_request_async(self, call: RpcCall, channel_index: int, timeout: float) -> Any:
        deadline = self._deadline_type(time.monotonic() + timeout)
        try:
            return await asyncio.to_thread(self._invoke_rpc, call, deadline)
        except asyncio.CancelledError:
            deadline.expire_now()
            raise

    def close(self) -> None:
        self._finalizer()

    async def close_async(self) -> None:
        await asyncio.to_thread(self.close)

    def _invoke_rpc(self, call: RpcCall, deadline: Any) -> Any:
        if not self._finalizer.alive:
            raise InvalidArgument("the client is closed")
        if os.getpid() != self._process_id:
            raise FailedPrecondition(
                "an in-process client can't be used after a fork: create one in the child process", "FORKED"
            )
        return call.consume_result(self._server.call_rpc(call.name, call.get_payload(), deadline))


def _close_server(server: Any, process_id: int) -> None:
    if os.getpid() == process_id:  # a forked child must not close its parent's store
        server.close()
