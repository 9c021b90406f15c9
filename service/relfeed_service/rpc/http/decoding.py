"""Decodes JSON bodies and query strings, within bounds on memory and time.

The decoder follows the schema, so it stops at the first value that is nested too deeply.
"""

import codecs
import re
from collections.abc import Mapping

import msgspec

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.rpc.http.requests import Request

MAX_VALUE_COUNT = 4_000_000  # a value of 2 bytes becomes a Python object of up to 64
BATCH_HINT = "Send `vectors` and `ids` in several calls, as candidates of a session or items of a collection"
_ERROR_OFFSET = re.compile(r"\(byte (\d+)\)")
_LAST_KEY = re.compile(rb'"([^"]*)$')
_MAX_KEY_BYTES = 80


class HttpError(ServiceError):
    """An error with a more specific HTTP status than that of its reason."""

    def __init__(self, http_code: int, reason: ErrorReason, message: str) -> None:
        super().__init__(reason, message)
        self.http_code = http_code


def decode_body[R: Request](body: bytes, request_type: type[R]) -> R:
    body = body.removeprefix(codecs.BOM_UTF8) or b"{}"
    if len(body) > MAX_VALUE_COUNT and sum(map(body.count, b",[{")) > MAX_VALUE_COUNT:
        message = f"the body exceeds the limit of {MAX_VALUE_COUNT:,} JSON values. {BATCH_HINT}"
        raise HttpError(413, ErrorReason.LIMIT_EXCEEDED, message)
    try:
        return msgspec.json.decode(body, type=request_type)
    except msgspec.ValidationError as error:
        raise ServiceError(ErrorReason.INVALID_FIELD, f"body: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"the body is not valid UTF-8 JSON{_describe_position(body, error)}: {error}"
        raise ServiceError(ErrorReason.INVALID_FIELD, message) from None


def decode_query_string[R: Request](parameters: Mapping[str, str], request_type: type[R]) -> R:
    try:
        return msgspec.convert(dict(parameters), request_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ServiceError(ErrorReason.INVALID_FIELD, f"query string: {error}") from None


def _describe_position(body: bytes, error: Exception) -> str:
    """Return a phrase that names the last key before a syntax error, or "" if there is none."""
    if isinstance(error, UnicodeDecodeError):
        offset = body.find(error.object)  # the decoder reports the invalid string, not its position
    else:
        offset = int(match[1]) if (match := _ERROR_OFFSET.search(str(error))) else len(body)
    key_end = max(body.rfind(b'":', 0, offset), 0)
    key = _LAST_KEY.search(body[max(key_end - _MAX_KEY_BYTES, 0) : key_end])
    return f" after the key `{key[1].decode(errors='replace')}`" if key else ""
