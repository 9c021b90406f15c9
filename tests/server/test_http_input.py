"""Malformed, oversized and deeply nested requests, sent to a worker with limited memory."""

import gzip
import http.client
import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relfeed_service.rpc.http.routes import ROUTES
from tests.faults.deployment import list_worker_processes
from tests.server.http_client import HttpClient, send_request

MAX_CPU_SECONDS = 5
VECTORS = b'"vectors": [[1, 0], [0, 1]]'


def post_rerank(server, body, headers=()):
    (worker,) = list_worker_processes(server)
    start_seconds = worker.cpu_times().user
    response = send_request(server.http_address, "POST", "/v1/rerank", body, headers)
    assert worker.cpu_times().user - start_seconds < MAX_CPU_SECONDS
    return response


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b"", "`vectors`"),
        (b"vectors", "not valid UTF-8 JSON"),
        (b"[]", "Expected `object`"),
        (b'{"vectors": [[1, 0], [0, ', "`vectors`"),
        (b'{"vectors": [[1, NaN]]}', "`vectors`"),
        (b'{"vectors": [[1, 1e999]]}', "$.vectors[0][1]"),
        (b'{"vectors": [[1, %s]]}' % (b"9" * 400), "$.vectors[0][1]"),
        (b'{"vectors": [[1, null]]}', "$.vectors[0][1]"),
        (b'{"vectors": [[1, "2"]]}', "$.vectors[0][1]"),
        (b'{"vectors": [[1, true]]}', "$.vectors[0][1]"),
        (b'{"vectors": [1, 2]}', "$.vectors[0]"),
        (b'{"vectors": [[1, 2], [3]]}', "vectors[1] has 1 values"),
        (b'{"vectors": [[]]}', "vectors"),
        (b'{"vectors": {"a": [[1]], "b": [[1], [2]]}}', "vectors"),
        (b'{"vectors": [[1], {"indices": [], "values": []}]}', "vectors[1]"),
        (b'{"vectors": [{"indices": [0], "values": [1]}]}', "`dimensions`"),
        (b'{"vectors": [{"indices": [0], "values": [], "dimensions": 2}]}', "vectors[0] has 1 indices"),
        (b'{"vectors": [{"indices": [2], "values": [1], "dimensions": 2}]}', "vectors: indices"),
        (b'{"vectors": [{"indices": [-1], "values": [1], "dimensions": 2}]}', "$.vectors[0].indices[0]"),
        (b'{%s, "ids": ["a"]}' % VECTORS, "1 ids for 2 vectors"),
        (b'{%s, "ids": ["a", 1.5]}' % VECTORS, "$.ids[1]"),
        (b'{%s, "ids": ["a", %s]}' % (VECTORS, b"9" * 100_000), "$.ids[1]"),
        (b'{%s, "ids": ["a", {"integer": "x"}]}' % VECTORS, "$.ids[1].integer"),
        (b'{%s, "ids": ["a", "\\ud800"]}' % VECTORS, "`ids`"),
        (b'{%s, "ids": ["a", "\xe9"]}' % VECTORS, "`ids`"),
        (b'{%s, "query": "shoes"}' % VECTORS, "$.query"),
        (b'{%s, "query": [1, [2]]}' % VECTORS, "query[1]"),
        (b'{%s, "scores": [1]}' % VECTORS, "scores"),
        (b'{%s, "feedback": {"0": "yes"}}' % VECTORS, "$.feedback"),
        (b'{%s, "feedback": {"0": 2}}' % VECTORS, "grade"),
        (b'{%s, "feedback": [{"id": 0, "grade": 1}, {"id": 0, "grade": 0}]}' % VECTORS, "feedback"),
        (b'{%s, "feedbak": {}}' % VECTORS, "`feedbak`"),
        (b'{%s, "method": {"alfa": 1}}' % VECTORS, "`alfa`"),
        (b'{%s, "method": {"seed": -1}}' % VECTORS, "seed"),
        (b'{%s, "metric": "manhattan"}' % VECTORS, "$.metric"),
        (b'{%s, "limit": -1}' % VECTORS, "$.limit"),
        (b"{%s} trailing" % VECTORS, "trailing"),
    ],
    ids=lambda value: ascii(value)[:70],
)
def test_malformed_body_is_rejected_by_field(memory_limited_server, body, expected_text):
    response = post_rerank(memory_limited_server, body)
    assert response.status == 400
    assert expected_text in response.json["message"]


@pytest.mark.parametrize("field", ["vectors", "ids", "query", "feedback", "method", "unknown"])
@pytest.mark.parametrize(("opening", "closing_bracket"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_deeply_nested_value_is_rejected_by_field(memory_limited_server, field, opening, closing_bracket):
    body = b'{"%s": %s1%s}' % (field.encode(), opening * 1_000_000, closing_bracket * 1_000_000)
    response = post_rerank(memory_limited_server, body)
    assert response.status == 400
    assert field in response.json["message"]


@pytest.mark.parametrize(
    ("prefix", "element", "count", "suffix", "status", "expected_text"),
    [
        (b'{"vectors": [[', b"0,", 30_000_000, b"0]]}", 413, "`vectors`"),
        (b'{"vectors": [', b"[],", 20_000_000, b"[]]}", 413, "`vectors`"),
        (b'{"vectors": [[0]], "ids": [', b'"",', 20_000_000, b'""]}', 413, "`ids`"),
        (b'{"vectors": [[', b"0,", 3_900_000, b"0]]}", 400, "--max-dimensions"),
        (b'{"vectors": [', b"[0],", 1_900_000, b"[0]]}", 400, "--max-items"),
        (b'{"vectors": [[0]], "ids": [', b'"ab",', 3_900_000, b'""]}', 400, "ids"),
        (b'{"vectors": [[0]], "ids": ["', b"x", 50_000_000, b'"]}', 400, "--max-id-bytes"),
        (b'{"', b"x", 50_000_000, b'": 1}', 400, "unknown field"),
    ],
)
def test_oversized_value_is_rejected_by_field(
    memory_limited_server, prefix, element, count, suffix, status, expected_text
):
    response = post_rerank(memory_limited_server, prefix + element * count + suffix)
    assert response.status == status
    assert expected_text in response.json["message"] and len(response.body) < 4000


def test_oversized_content_length_is_rejected_before_the_body_is_sent(memory_limited_server):
    response = post_rerank(memory_limited_server, b"{", {"Content-Length": str(1 << 40)})
    assert (response.status, response.json["reason"]) == (413, "LIMIT_EXCEEDED")


def test_oversized_chunked_body_is_rejected(memory_limited_server):
    response = post_rerank(memory_limited_server, (b" " * 2**20 for _ in range(70)))
    assert (response.status, response.json["reason"]) == (413, "LIMIT_EXCEEDED")


def test_compressed_body_is_rejected(memory_limited_server):
    response = post_rerank(
        memory_limited_server, gzip.compress(b"{%s}" % VECTORS), {"Content-Encoding": "gzip"}
    )
    assert response.status == 415
    assert "Content-Encoding" in response.json["message"]


def test_body_with_byte_order_mark_and_charset_is_accepted(memory_limited_server):
    headers = {"Content-Type": "Application/JSON; charset=utf-8"}
    response = post_rerank(
        memory_limited_server, b'\xef\xbb\xbf{%s,\r\n"query": [0, 1]}\r\n' % VECTORS, headers
    )
    assert response.json["ids"] == [1, 0]


@pytest.mark.parametrize(
    ("method", "path", "expected_text"),
    [
        ("GET", "/v1/sessions?page_size=many", "$.page_size"),
        ("GET", "/v1/sessions?size=1", "`size`"),
        ("POST", f"/v1/sessions/{'0' * 32}/rank?limit=1", "only a JSON body"),
    ],
)
def test_invalid_query_string_is_rejected_by_field(memory_limited_server, method, path, expected_text):
    response = send_request(memory_limited_server.http_address, method, path)
    assert response.status == 400
    assert expected_text in response.json["message"]


def test_corrupt_export_is_rejected_and_stores_nothing(memory_limited_server):
    client = HttpClient(memory_limited_server.http_address)
    session = client.create_session([[1, 0], [0, 1]], feedback={0: 1})
    export = session.get_resource("/export")
    session.delete()
    bodies = [export[:index] + bytes([byte ^ 1]) + export[index + 1 :] for index, byte in enumerate(export)]
    bodies += [b"{}", export[:-1], export + b"x", export.partition(b"\n")[0] + b"\n\xff\xff\xff\xff\x0f"]
    for body in bodies:
        headers = {"Content-Type": "application/octet-stream"}
        assert 400 <= send_request(client.address, "POST", "/v1/sessions/import", body, headers).status < 500
    assert session.id not in [info.id for info in client.list_sessions()]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(st.sampled_from(["", "0", "id", "grade", "integer", "count", "alpha"]), values)
    ),
    max_leaves=6,
)


@settings(max_examples=400)
@given(data=st.data())
def test_arbitrary_field_value_causes_no_server_error(http_server, data):
    route = data.draw(st.sampled_from([route for route in ROUTES if route.has_json_body]))
    field_names = route.request_type.__struct_fields__
    valid_values = {"vectors": [[1, 0], [0, 1]], "ids": [0, 1], "name": "arbitrary"}
    body = {name: value for name, value in valid_values.items() if name in field_names}
    body[data.draw(st.sampled_from(field_names))] = data.draw(JSON_VALUES)
    session = HttpClient(http_server.http_address).create_session([[1, 0], [0, 1]], request_id="arbitrary")
    path = route.path.format(session_id=session.id, name="arbitrary")
    response = send_request(http_server.http_address, "POST", path, json.dumps(body).encode())
    assert response.status < 500, response.json


def test_connection_is_reusable_after_an_error(memory_limited_server):
    with closing(http.client.HTTPConnection(memory_limited_server.http_address, timeout=60)) as connection:
        for content_type, status in (("text/plain", 415), ("application/json", 200)):
            connection.request("POST", "/v1/rerank", b"{%s}" % VECTORS, {"Content-Type": content_type})
            with connection.getresponse() as response:
                assert response.status == status and response.read()
