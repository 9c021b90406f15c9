"""A loopback TCP proxy that can drop replies, hold requests and simulate a network partition."""

import itertools
import random
import socket
import threading
from contextlib import contextmanager, suppress


class Proxy:
    """To drop a reply, it forwards the request, and then closes the connection."""

    def __init__(self, upstream_port, seed=0):
        self._upstream, self._random = ("127.0.0.1", upstream_port), random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.loss_rate = 0.0  # the fraction of replies to drop
        self.dropped_count = 0
        self.rewrite_reply = lambda data: data
        self._sockets = {self._listener}
        self._should_drop_reply, self._should_drop_grpc_response = lambda request: False, False
        self._blocked_hosts, self._unblocked = frozenset(), threading.Condition()

    @contextmanager
    def drop_reply(self, marker, skip=0):
        """Drop the reply to one request that contains the bytes `marker`, after `skip` such requests."""
        matches = itertools.count()
        with self._inspect_requests(lambda request: marker in request and next(matches) == skip):
            yield

    @contextmanager
    def drop_grpc_response(self):
        """Drop the next gRPC response, but none of HTTP/2's control frames."""
        self._should_drop_grpc_response = True
        yield
        self._should_drop_grpc_response = False

    @contextmanager
    def hold_requests(self, marker):
        """Delay the requests that contain `marker` until the block ends, and yield a list of them."""
        requests, released = [], threading.Event()

        def hold_request(request):
            if marker in request:
                requests.append(request)
                released.wait()

        try:
            with self._inspect_requests(hold_request):
                yield requests
        finally:
            released.set()

    def block_hosts(self, hosts):
        """Stall the connections from exactly these source addresses, in both directions."""
        with self._unblocked:
            self._blocked_hosts = frozenset(hosts)
            self._unblocked.notify_all()

    @contextmanager
    def _inspect_requests(self, should_drop_reply):
        previous, self._should_drop_reply = self._should_drop_reply, should_drop_reply
        try:
            yield
        finally:
            self._should_drop_reply = previous

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        _shut_down_sockets(*self._sockets.copy())
        self.block_hosts([])
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve_client, args=self._listener.accept(), daemon=True).start()

    def _serve_client(self, client, client_address):
        with suppress(OSError), client, socket.create_connection(self._upstream) as server:
            self._sockets.add(client)
            is_marked = threading.Event()

            def filter_request(data):
                self._wait_until_unblocked(client_address[0])
                if self._should_drop_reply(data):
                    is_marked.set()
                return data

            def filter_reply(data):
                self._wait_until_unblocked(client_address[0])
                is_dropped = is_marked.is_set() or self._random.random() < self.loss_rate
                if self._should_drop_grpc_response and _has_headers_frame(data):
                    is_dropped, self._should_drop_grpc_response = True, False
                self.dropped_count += is_dropped
                return None if is_dropped else self.rewrite_reply(data)

            thread = threading.Thread(
                target=_forward_data, args=(client, server, filter_request), daemon=True
            )
            thread.start()
            _forward_data(server, client, filter_reply)
            thread.join()
            self._sockets.discard(client)

    def _wait_until_unblocked(self, host):
        if host in self._blocked_hosts:
            with self._unblocked:
                self._unblocked.wait_for(lambda: host not in self._blocked_hosts)


def _has_headers_frame(data):
    while len(data) >= 9 and data[3] != 1:
        data = data[9 + int.from_bytes(data[:3]) :]
    return len(data) >= 9


def _forward_data(source, sink, filter_data):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while (data := source.recv(1 << 16)) and (data := filter_data(data)):
            sink.sendall(data)
    _shut_down_sockets(source, sink)


def _shut_down_sockets(*sockets):
    for one_socket in sockets:
        with suppress(OSError):
            one_socket.shutdown(socket.SHUT_RDWR)
