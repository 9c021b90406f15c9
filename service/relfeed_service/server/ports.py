"""Resolves and reserves the addresses that the server listens on."""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from relfeed_service.server.config import StartupError

_BACKLOG = 1024


class ListenAddress(NamedTuple):
    host: str  # an IP address
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    def bind_socket(self, reuse_port: bool = False) -> socket.socket:
        """Return a bound socket. As in gRPC, both 0.0.0.0 and :: mean IPv4 and, if the host has it, IPv6."""
        host = self.host
        if ipaddress.ip_address(host).is_unspecified:
            host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        with ExitStack() as stack:
            bound = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse_port)
            if host == "::":
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
            bound.bind((host, self.port))
            stack.pop_all()
        return bound

    def create_listener(self, reuse_port: bool = False) -> socket.socket:
        listener = self.bind_socket(reuse_port)
        listener.listen(_BACKLOG)
        return listener


@contextmanager
def reserve_port(host: str, port: int, flag: str) -> Iterator[ListenAddress]:
    """Reserve a port for this server's listeners, which must set `reuse_port`. Port 0 selects a free one.

    The workers share the port through SO_REUSEPORT, which would also let a second server bind it.
    """
    try:
        *_, socket_address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        address = ListenAddress(str(socket_address[0]), port)
        address.bind_socket().close()  # fails if the port has a listener, or another server's reservation
        reservation = address.bind_socket(reuse_port=True)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} is already in use on {host}: free it, or change {flag}"
            ) from None
        raise StartupError(f"{flag}: can't listen on {host}:{port}: {error.strerror}") from None
    with reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        yield address._replace(port=reservation.getsockname()[1])
