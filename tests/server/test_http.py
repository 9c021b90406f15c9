"""What is specific to HTTP: OpenAPI, browsers, JavaScript's integers and the documented examples."""

import json
import re
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import jsonschema
import pytest
from playwright.sync_api import sync_playwright

import relfeed
from relfeed_service.domain.errors import ErrorReason
from relfeed_service.rpc.dispatch import RPCS
from relfeed_service.rpc.error_mapping import STATUSES
from relfeed_service.rpc.http.routes import ROUTES
from tests.doc_examples import extract_code_blocks
from tests.server.http_client import HttpClient, send_request
from tests.servers import ROOT, Server, find_executable
from tests.session_helpers import list_session_ids

VECTORS = [[1, 0], [0, 1], [1, 1], [2, 1]]
EXAMPLE_BODIES = {  # by operation id, in an order in which each succeeds
    "CreateCollection": {"name": "openapi", "vectors": {"text": VECTORS}},
    "UpsertItems": {"vectors": {"text": [[3, 1]]}, "ids": [{"integer": str(2**70)}]},
    "RemoveItems": {"ids": [3]},
    "GetCollection": None,
    "ListCollections": None,
    "Rerank": {
        "collection": "openapi",
        "feedback": {},
        "select": {"count": 1},
        "include_refined_query": True,
    },
    "DeleteCollection": None,
    "CreateSession": {"vectors": VECTORS, "method": {"selector": "claprid", "ranker": "mpm"}},
    "AddCandidates": {"vectors": [[1, 3]]},
    "LookUpCandidates": {"ids": [0, "new"], "relevant_limit": 1},
    "SubmitFeedback": {"relevant": [0], "irrelevant": [1], "skipped": [2], "select": {}, "rank": {}},
    "SelectInformative": {"count": 1},
    "Rank": {"limit": None, "include_refined_query": True},
    "ScoreVectors": {"vectors": VECTORS},
    "CheckRecall": None,
    "ListFeedback": None,
    "ListFeedbackEvents": None,
    "RemoveCandidates": {"ids": [3]},
    "GetSession": None,
    "ListSessions": None,
    "ExportSession": None,
    "DeleteSession": None,
    "ImportSession": None,
}


@pytest.fixture(scope="module")
def openapi(http_server):
    return send_request(http_server.http_address, "GET", "/openapi.json").json


def test_every_rpc_has_a_route():
    assert {route.rpc_name for route in ROUTES} == set(RPCS)


def test_openapi_describes_each_real_request_and_response(http_server, openapi):
    def validate_json(value, description):
        schema = description["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": openapi["components"]}).validate(value)

    operations = {
        operation["operationId"]: (method.upper(), path, operation)
        for path, methods in openapi["paths"].items()
        for method, operation in methods.items()
    }
    assert operations.keys() == EXAMPLE_BODIES.keys()
    session_id = export = None
    for operation_id, body in EXAMPLE_BODIES.items():
        method, path, operation = operations[operation_id]
        path, headers = path.format(session_id=session_id, name="openapi"), {}
        if operation_id == "ImportSession":
            body, headers = export, {"Content-Type": next(iter(operation["requestBody"]["content"]))}
        elif body:
            validate_json(body, operation["requestBody"])
        response = send_request(http_server.http_address, method, path, body, headers)
        assert response.status == 200, (operation_id, response.body)
        assert response.getheader("Content-Type") in operation["responses"]["200"]["content"]
        if operation_id == "ExportSession":
            export = response.body
        else:
            validate_json(response.json, operation["responses"]["200"])
        session_id = response.json["id"] if operation_id == "CreateSession" else session_id
        failure = send_request(http_server.http_address, method, f"{path}?unknown=1", body, headers)
        validate_json(failure.json, operation["responses"]["default"])


def test_openapi_lists_exactly_the_methods_of_each_path(http_server, openapi):
    for path, methods in openapi["paths"].items():
        response = send_request(http_server.http_address, "PUT", path.format(session_id="x", name="x"))
        assert (response.status, response.json["reason"]) == (405, "UNKNOWN_ROUTE")
        if path != "/v1/sessions/import":  # it also matches the path of a session
            assert set(response.getheader("Allow").lower().split(",")) == methods.keys()
    assert send_request(http_server.http_address, "GET", "/v1/unknown").status == 404


def test_docs_list_every_route_and_request_key(openapi):
    page = (ROOT / "docs/http.md").read_text()
    for route in ROUTES:
        assert f"`{route.method} {route.path}`" in page
        assert all(f"`{key}`" in page for key in route.request_type.__struct_fields__), route.path


def test_every_error_reason_has_its_documented_status():
    page = (ROOT / "docs/http.md").read_text()
    for reason in ErrorReason:
        assert re.search(
            rf"^\| {STATUSES[reason].http_code}\b.*`{STATUSES[reason].reason}`", page, re.MULTILINE
        )


def test_json_keys_match_the_public_names(openapi):
    schemas = openapi["components"]["schemas"]
    actual = [f"{name}: {' '.join(schema['properties'])}".strip() for name, schema in sorted(schemas.items())]
    assert actual == (ROOT / "tests/server/json_keys.txt").read_text().splitlines()


def test_listing_follows_page_tokens(http_server):
    client, listed_ids, token = HttpClient(http_server.http_address), [], ""
    created_ids = {client.create_session(VECTORS).id for _ in range(5)}
    while token is not None:
        page = client.call_route("GET", f"/sessions?page_size=2&page_token={token}")
        assert len(page.sessions) <= 2
        listed_ids, token = listed_ids + [session.id for session in page.sessions], page.next_page_token
    assert created_ids <= set(listed_ids) and listed_ids == sorted(set(listed_ids))


def test_refined_query_is_accepted_as_a_query(http_server):
    sparse_vectors = [
        {"indices": [index], "values": [1], "dimensions": 50_000} for index in (7, 7, 9, 49_999)
    ]
    for vectors in (VECTORS, sparse_vectors, {"dense": VECTORS, "sparse": sparse_vectors}):
        body = {"vectors": vectors, "feedback": {"2": 1, "0": 0}, "include_refined_query": True}
        query = send_request(http_server.http_address, "POST", "/v1/rerank", body).json["refined_query"]
        ranked_ids = HttpClient(http_server.http_address).rerank(vectors, query=query).ids
        assert ranked_ids.index(2) < ranked_ids.index(0), query


def run_node_script(script):
    command = [find_executable("node"), "--input-type=module", "--eval", script]
    return subprocess.check_output(command, text=True, timeout=120)


def test_large_integer_ids_survive_javascript(http_server):
    ids = [2**53 - 1, 2**53, 2**53 + 1, -(2**53) - 1, 2**80, str(2**53 + 1)]
    with relfeed.Client(http_server.address) as client:
        session = client.create_session([[1, row] for row in range(6)], ids)
        output = run_node_script(f"""
            const headers = {{ "Content-Type": "application/json" }};
            const post = (path, body) => fetch(
              `http://{http_server.http_address}/v1/sessions/{session.id}/${{path}}`,
              {{ method: "POST", headers, body: JSON.stringify(body) }},
            ).then((response) => response.json());
            const {{ ids }} = await post("rank", {{}});
            await post("feedback", {{ relevant: ids }});
            console.log(JSON.stringify(ids));
        """)
        assert session.feedback() == dict.fromkeys(ids, 1)
    assert all(form in json.loads(output) for form in (2**53 - 1, {"integer": str(2**53)}, str(2**53 + 1)))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "127.0.0.1.example:80"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Host": "localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
    ],
)
def test_request_without_keys_is_rejected_if_a_page_could_send_it(http_server, headers, status):
    response = send_request(http_server.http_address, "POST", "/v1/rerank", {"vectors": VECTORS}, headers)
    assert response.status == status
    assert response.getheader("Access-Control-Allow-Origin") is None


def test_page_of_another_origin_reads_and_changes_nothing(http_server, tmp_path):
    script = """async ([url, sessionUrl, body]) => {
      const headers = { "Content-Type": "application/json" };
      const results = await Promise.allSettled([
        fetch(url),
        fetch(url, { method: "POST", headers, body }),
        fetch(sessionUrl, { method: "DELETE" }),
        fetch(url, { method: "POST", mode: "no-cors", headers, body }),
      ]);
      return results.map((result) => result.value?.type ?? "blocked");
    }"""
    client, url = HttpClient(http_server.http_address), f"http://{http_server.http_address}/v1/sessions"
    session_id, earlier_ids = client.create_session(VECTORS).id, list_session_ids(client)
    site = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    with site, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_executable("chromium")).new_page()
        page.goto(f"http://127.0.0.1:{site.server_port}")
        results = page.evaluate(script, [url, f"{url}/{session_id}", json.dumps({"vectors": VECTORS})])
        site.shutdown()
    assert results == ["blocked", "blocked", "blocked", "opaque"]
    assert session_id in list_session_ids(client) <= earlier_ids


def extract_http_examples(language, server):
    blocks = extract_code_blocks("docs/http.md", language, server)
    return [block.replace("localhost:8080", server.http_address) for block in blocks]


def test_documented_curl_commands_succeed(tmp_path):
    with Server(tmp_path, "--http-port", 0) as server:
        script = "\n".join(block for block in extract_http_examples("sh", server) if "curl" in block)
        strict_curl = 'curl() { command curl --silent --fail-with-body --write-out "\\n" "$@"; }\n'
        output = subprocess.check_output(
            ["bash", "-euo", "pipefail", "-c", strict_curl + script], cwd=tmp_path, text=True, timeout=120
        )
    responses = [json.loads(line) for line in output.splitlines() if line]
    assert len(responses) == len(re.findall(r"^curl (?!.*--output)", script, re.MULTILINE))
    assert responses[0]["ids"] == ["a", "b"]


def test_documented_node_guide_promotes_items_like_the_clicked_ones(http_server):
    before, after = run_node_script("\n".join(extract_http_examples("js", http_server))).splitlines()
    assert before.count("cat-") < after.count("cat-") == 4
