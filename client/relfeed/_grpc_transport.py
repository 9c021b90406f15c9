"""gRPC channels to a server or its replicas, and their security."""

import ipaddress
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from relfeed._fork import fork_guard
from relfeed._transport import RpcCall
from relfeed.errors import InvalidArgument, convert_rpc_error
from relfeed.v1.relfeed_pb2_grpc import FeedbackServiceStub

_CHANNEL_COUNT = 8
_MIN_CHANNELS_PER_ADDRESS = 4
_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    # Each channel gets its own connection, to a random address of the name, and so reaches its own worker.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config", '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the connect timeout
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),  # without it, a call to an unreachable host hangs for a minute
]
# grpc.aio may replace the status that ended an upload early with this one. Another attempt gets the real one.
_OVERWRITTEN_STATUS = "Internal error from Core"
_MAX_OVERWRITTEN_STATUSES = 30  # under load, about a third of the repeated attempts lose their status again
_ADDRESS_PATTERN = re.compile(r"(?:dns:(?:///)?|ipv[46]:/*)?(?:\[(?P<ipv6>.*)\]|(?P<host>[^:]*))(?::\d+)?")


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files."""

    ca: str | os.PathLike[str] | None = None  # by default, the public certificate authorities
    cert: str | os.PathLike[str] | None = None  # with `key`, for mutual TLS
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None  # the name on the server's certificate, if not the target's

    def load_credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert) != bool(self.key):
            raise InvalidArgument("tls: give both cert and key, or neither")
        ca, key, cert = (Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert))
        return grpc.ssl_channel_credentials(ca, key, cert)


class GrpcTransport:
    """Several channels for each address, opened on first use."""

    def __init__(
        self, target: str | Sequence[str], api_key: str | None, tls: Tls | bool | None, is_async: bool
    ) -> None:
        self._addresses = _parse_target(target)
        self._metadata = _build_authorization(api_key) if api_key else None
        if api_key and tls is None and not all(map(is_local_address, self._addresses)):
            raise InvalidArgument(
                f"the API key would be sent to {target} unencrypted: "
                "pass tls=True, or tls=False on a trusted network"
            )
        tls_settings = Tls() if tls is True else tls
        self._credentials = tls_settings.load_credentials() if tls_settings else None
        self._options = list(_CHANNEL_OPTIONS)
        if tls_settings and tls_settings.server_name:
            self._options.append(("grpc.ssl_target_name_override", tls_settings.server_name))
        self._grpc_module: Any = grpc.aio if is_async else grpc
        self.replica_count = len(self._addresses)
        channels_per_address = max(_CHANNEL_COUNT // self.replica_count, _MIN_CHANNELS_PER_ADDRESS)
        self._channel_count = self.replica_count * channels_per_address
        # A forked child must neither use nor close its parent's channels.
        self._channels_by_process: dict[int, dict[int, tuple[Any, FeedbackServiceStub]]] = defaultdict(dict)
        self._is_closed = False

    def send_request(self, call: RpcCall, channel_index: int, timeout: float) -> Any:
        with fork_guard:
            try:
                return call.consume_result(self._invoke_rpc(call, channel_index, timeout))
            except grpc.RpcError as error:
                raise convert_rpc_error(error, ", ".join(self._addresses)) from None

    async def send_request_async(self, call: RpcCall, channel_index: int, timeout: float) -> Any:
        fork_guard.require_usable_aio()
        deadline, overwritten_count = time.monotonic() + timeout, 0
        while True:
            try:
                result = self._invoke_rpc(call, channel_index, deadline - time.monotonic())
                if call.handle_response is None:
                    return await result
                response_index = 0
                async for response in result:
                    call.handle_response(response_index, response)
                    response_index += 1
                return None
            except grpc.RpcError as error:
                overwritten_count += 1
                if error.details() != _OVERWRITTEN_STATUS or overwritten_count > _MAX_OVERWRITTEN_STATUSES:
                    raise convert_rpc_error(error, ", ".join(self._addresses)) from None

    def close(self) -> None:
        for channel in self._release_channels():
            channel.close()

    async def close_async(self) -> None:
        for channel in self._release_channels():
            await channel.close()

    def _release_channels(self) -> list[Any]:
        self._is_closed = True
        return [channel for channel, _ in list(self._channels_by_process.pop(os.getpid(), {}).values())]

    def _invoke_rpc(self, call: RpcCall, channel_index: int, timeout: float) -> Any:
        if self._is_closed:
            raise InvalidArgument("the client is closed")
        channel_index %= self._channel_count
        channels = self._channels_by_process[os.getpid()]
        if channel_index not in channels:
            channel = self._open_channel(self._addresses[channel_index % self.replica_count])
            if self._grpc_module is grpc.aio:
                fork_guard.aio_channels.add(channel)
            channels.setdefault(channel_index, (channel, FeedbackServiceStub(channel)))
        rpc = getattr(channels[channel_index][1], call.name)
        return rpc(call.get_payload(), timeout=timeout, metadata=self._metadata)

    def _open_channel(self, address: str) -> Any:
        # Otherwise gRPC sends loopback calls, and their unencrypted API key, to `https_proxy`.
        options = [*self._options, ("grpc.enable_http_proxy", int(not is_local_address(address)))]
        if self._credentials:
            return self._grpc_module.secure_channel(address, self._credentials, options)
        return self._grpc_module.insecure_channel(address, options)


def is_local_address(address: str) -> bool:
    """Return whether the gRPC target `address` is on this host."""
    if address.startswith(("unix:", "unix-abstract:")):
        return True
    if not (match := _ADDRESS_PATTERN.fullmatch(address)):
        return False
    host = match["ipv6"] or match["host"] or ""
    try:
        ip_address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
    return ip_address.is_loopback or ip_address.is_unspecified


def _parse_target(target: str | Sequence[str]) -> list[str]:
    entries = target.split(",") if isinstance(target, str) else target
    addresses = [str(address).strip() for address in entries] if isinstance(entries, Iterable) else []
    if not addresses or any(not address or re.match("https?://", address) for address in addresses):
        raise InvalidArgument(
            f"target must be host:port, or several of them, not {target!r}. A path goes in data_directory"
        )
    return addresses


def _build_authorization(api_key: str) -> tuple[tuple[str, str], ...]:
    key = api_key.strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidArgument("api_key must be printable ASCII")
    return (("authorization", f"Bearer {key}"),)
