"""The HTTP server. An event loop does the I/O, and each admitted call runs in a thread, as with gRPC."""

import asyncio
import contextvars
import ipaddress
import itertools
import logging
import math
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from relfeed import _export_file
from relfeed._validation import parse_text
from relfeed.errors import REASON_KEY
from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.rpc.dispatch import MAX_REQUEST_BYTES, MAX_THREADS, RPCS, AdmittedCall, Dispatcher
from relfeed_service.rpc.error_mapping import CallError
from relfeed_service.rpc.http import responses
from relfeed_service.rpc.http.decoding import BATCH_HINT, HttpError, decode_body, decode_query_string
from relfeed_service.rpc.http.routes import BINARY_TYPE, JSON_TYPE, ROUTES, Route, build_openapi_document

_OPENAPI_PATH = "/openapi.json"
_READ_BUFFER_BYTES = 1 << 20
_KEEPALIVE_SECONDS = 620.0  # above that of common load balancers, which must be the side that closes
_CLOSE_SECONDS = 0.5  # for the last responses to be sent after draining

type _Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

logger = logging.getLogger(__name__)
# aiohttp answers malformed HTTP with 400. Its log record would quote the request, perhaps with an API key.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class HttpServer:
    def __init__(
        self,
        dispatcher: Dispatcher,
        listener: socket.socket,
        ssl_context: ssl.SSLContext | None,
        stream_timeout: float,
    ) -> None:
        """`ssl_context` is the initial one. Assign to the attribute to replace it for new connections."""
        self._dispatcher, self._listener, self._stream_timeout = dispatcher, listener, stream_timeout
        self._is_loopback = _is_loopback_host(listener.getsockname()[0])
        self.ssl_context = ssl_context
        self._loop, self._executor = asyncio.new_event_loop(), ThreadPoolExecutor(MAX_THREADS)
        self._active_calls: set[asyncio.Future[web.StreamResponse]] = set()
        self._is_draining = False
        self._openapi_document = build_openapi_document()

    def start_serving(self) -> None:
        threading.Thread(target=self._loop.run_forever, name="relfeed-http", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start_site(), self._loop).result()

    def stop_serving(self, timeout: float) -> None:
        """Stop accepting connections, and wait up to `timeout` seconds for the calls in flight."""
        asyncio.run_coroutine_threadsafe(self._drain_calls(timeout), self._loop).result()

    async def _start_site(self) -> None:
        application = web.Application(middlewares=[self._create_middleware()])
        application.router.add_get(_OPENAPI_PATH, self._get_openapi_document)
        for route in ROUTES:
            path = route.path.replace("}", ":[^/]+}")  # by default, a parameter can't contain braces
            application.router.add_route(route.method, path, partial(self._handle_request, route))
        self._runner = web.AppRunner(
            application,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=_KEEPALIVE_SECONDS,
            logger=logger,
            read_bufsize=_READ_BUFFER_BYTES,
            shutdown_timeout=_CLOSE_SECONDS,
        )
        await self._runner.setup()
        if self.ssl_context:  # called in every handshake, also without a server name
            self.ssl_context.sni_callback = lambda tls, *_: setattr(tls, "context", self.ssl_context)
        self._site = web.SockSite(self._runner, self._listener, ssl_context=self.ssl_context)
        await self._site.start()

    async def _drain_calls(self, timeout: float) -> None:
        self._is_draining = True
        await self._site.stop()
        with suppress(TimeoutError):  # before `cleanup`, which stops reading request bodies
            async with asyncio.timeout(timeout):
                while self._active_calls:
                    await asyncio.wait(self._active_calls)
        await self._runner.cleanup()

    def _create_middleware(self) -> Any:
        @web.middleware
        async def handle_errors(request: web.Request, handler: _Handler) -> web.StreamResponse:
            response: web.StreamResponse
            if not self._dispatcher.api_keys and (cause := self._detect_cross_site_request(request)):
                message = f"{cause}: without API keys, this server accepts no requests from web pages"
                return _create_error_response(403, responses.Error("UNAUTHENTICATED", message, None))
            try:
                response = await handler(request)
            except CallError as error:
                response = _convert_call_error(error)
            except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
                message = f"there is no route {request.method} {request.path!r:.200}: see {_OPENAPI_PATH}"
                response = _create_error_response(
                    error.status, responses.Error("UNKNOWN_ROUTE", message, None)
                )
                if "Allow" in error.headers:
                    response.headers["Allow"] = error.headers["Allow"]
            if self._is_draining:
                response.force_close()
            return response

        return handle_errors

    def _detect_cross_site_request(self, request: web.Request) -> str | None:
        """Return the evidence that another site made a browser send `request`, or None."""
        host = request.headers.get("Host", "localhost")
        if request.headers.get("Origin") not in (None, f"{request.scheme}://{host}"):
            return "the Origin header names another site"
        if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            return "the Sec-Fetch-Site header names another site"
        host_name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._is_loopback and not _is_loopback_host(host_name):  # DNS rebinding
            return "the Host header is not localhost or a loopback address"
        return None

    async def _get_openapi_document(self, _: web.Request) -> web.Response:
        return _create_json_response(self._openapi_document)

    async def _handle_request(self, route: Route, request: web.Request) -> web.StreamResponse:
        call = self._dispatcher.admit_call("http", RPCS[route.rpc_name], request.headers)
        exchange = _Exchange(route, request, call, self._stream_timeout)
        future = self._loop.run_in_executor(self._executor, contextvars.Context().run, exchange.serve_call)
        self._active_calls.add(future)
        future.add_done_callback(self._active_calls.discard)
        try:
            return await asyncio.shield(future)  # the thread must run in any case, to release the ticket
        except asyncio.CancelledError:
            call.cancel_work()
            raise


class _Exchange:
    """One request and its response. It is created in the event loop, and its methods run in a thread."""

    def __init__(self, route: Route, request: web.Request, call: AdmittedCall, stream_timeout: float) -> None:
        self._route, self._request, self._call, self._stream_timeout = route, request, call, stream_timeout
        self._loop = asyncio.get_running_loop()
        self._download = (
            web.StreamResponse(headers={"Content-Type": BINARY_TYPE}) if call.rpc.is_download else None
        )

    def serve_call(self) -> web.StreamResponse:
        try:
            with self._call:
                return self._invoke_servicer()
        except CallError as error:
            if self._download is None or not self._download.prepared:
                return _convert_call_error(error)
            if transport := self._request.transport:  # the status is sent, so only this can report the error
                self._loop.call_soon_threadsafe(transport.abort)
            return self._download

    def read(self, byte_count: int) -> bytes:
        """Return the next `byte_count` bytes of an import, or fewer at its end."""
        if not 0 <= byte_count <= MAX_REQUEST_BYTES:
            raise ServiceError(ErrorReason.INVALID_FIELD, "the body is a corrupt export: export it again")
        return self._run_in_loop(self._receive_bytes(byte_count, is_retained=False))

    def _invoke_servicer(self) -> web.StreamResponse:
        route, call = self._route, self._call
        messages = self._receive_import() if route.is_import else iter([self._receive_message()])
        check_deadline()
        result = call.servicer_method(messages if call.rpc.is_upload else next(messages))
        if route.response_type is None:
            return self._send_export(result)
        content = getattr(result, route.response_field) if route.response_field else result
        return _create_json_response(route.response_type.from_message(content))

    def _receive_message(self) -> Any:
        """Return the RPC's request. Decoding takes CPU time and memory, so it waits for the call's slot."""
        route, request = self._route, self._request
        path_fields = {name: parse_text(value, name) for name, value in request.match_info.items()}
        body = self._read_json_body() if route.has_json_body else b""
        self._call.acquire_slot(next(iter(path_fields.values()), ""))
        message = self._call.rpc.request_type(**path_fields)
        if not route.has_json_body:
            decode_query_string(request.query, route.request_type).fill_message(message)
        elif request.query:
            raise ServiceError(ErrorReason.INVALID_FIELD, "query string: this route takes only a JSON body")
        else:
            decode_body(body, route.request_type).fill_message(message)
        return message

    def _receive_import(self) -> Iterator[Any]:
        self._require_content_type(BINARY_TYPE, f"-H 'Content-Type: {BINARY_TYPE}'")
        request_id = self._receive_message().request_id
        messages = _export_file.parse_stream(self, "the body")
        (first_message := next(messages)).request_id = request_id
        return itertools.chain([first_message], messages)

    def _read_json_body(self) -> bytes:
        if not self._request.body_exists:
            return b""
        self._require_content_type(JSON_TYPE, "--json")
        if (self._request.content_length or 0) <= MAX_REQUEST_BYTES:
            body = self._run_in_loop(self._receive_bytes(MAX_REQUEST_BYTES + 1, is_retained=True))
            if len(body) <= MAX_REQUEST_BYTES:
                return body
        message = f"the body exceeds the limit of {MAX_REQUEST_BYTES >> 20} MiB. {BATCH_HINT}"
        raise HttpError(413, ErrorReason.LIMIT_EXCEEDED, message)

    def _require_content_type(self, expected: str, curl_option: str) -> None:
        """A browser can't send these types to another site without a preflight, which is never granted."""
        if self._request.content_type != expected:
            message = f"Content-Type must be {expected}: with curl, use {curl_option}"
            raise HttpError(415, ErrorReason.INVALID_FIELD, message)
        if self._request.headers.get("Content-Encoding", "identity") != "identity":
            raise HttpError(
                415, ErrorReason.INVALID_FIELD, "Content-Encoding: the body must not be compressed"
            )

    def _send_export(self, messages: Iterator[Any]) -> web.StreamResponse:
        assert self._download is not None
        for chunk in _export_file.serialize_messages(message.part for message in messages):
            self._run_in_loop(self._send_bytes(self._download, chunk))
        return self._download

    async def _receive_bytes(self, max_count: int, is_retained: bool) -> bytes:
        chunks = []
        while max_count:
            async with asyncio.timeout(self._stream_timeout):
                chunk = await self._request.content.read(min(max_count, _READ_BUFFER_BYTES))
            if not chunk:
                break
            if is_retained:
                self._call.reserve_bytes(len(chunk))
            chunks.append(chunk)
            max_count -= len(chunk)
        return b"".join(chunks)

    async def _send_bytes(self, response: web.StreamResponse, data: bytes) -> None:
        async with asyncio.timeout(self._stream_timeout):
            await response.prepare(self._request)
            await response.write(data)

    def _run_in_loop[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        except TimeoutError:
            raise TimeoutError(
                f"the client was idle for {self._stream_timeout:g} s (--stream-timeout)"
            ) from None
        except OSError, CancelledError:
            raise TimeoutError("the connection was closed") from None
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise ServiceError(ErrorReason.INVALID_FIELD, f"the body is malformed: {error}") from None


def _is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _create_json_response(content: object, http_code: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), status=http_code, content_type=JSON_TYPE)


def _convert_call_error(error: CallError) -> web.Response:
    status = error.status
    http_code = error.__cause__.http_code if isinstance(error.__cause__, HttpError) else status.http_code
    return _create_error_response(http_code, responses.Error(status.reason, str(error), status.retry_after))


def _create_error_response(http_code: int, error: responses.Error) -> web.Response:
    response = _create_json_response(error, http_code)
    response.headers[REASON_KEY] = error.reason
    if error.retry_after is not None:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
    if http_code == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
