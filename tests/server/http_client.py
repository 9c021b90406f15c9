"""A client of the HTTP API, with the SDK's method names, so that one test runs on every transport."""

import http.client
import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, urlencode

from scipy import sparse

import relfeed

ERROR_TYPES = {400: relfeed.InvalidArgument, 401: relfeed.Unauthenticated, 404: relfeed.NotFound}


def send_request(address, method, path, body=None, headers=(), ssl_context=None):
    """Return the response, with its bytes in `.body`. A dict as `body` is sent as JSON."""
    if isinstance(body, dict):
        body = json.dumps(body, default=encode_array).encode()
    headers = ({"Content-Type": "application/json"} if body else {}) | dict(headers)
    if ssl_context:
        connection = http.client.HTTPSConnection(address, timeout=120, context=ssl_context)
    else:
        connection = http.client.HTTPConnection(address, timeout=120)
    with closing(connection):
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        response.body = response.read()
    response.json = json.loads(response.body) if "json" in response.getheader("Content-Type", "") else None
    return response


def encode_array(value):
    if isinstance(value, relfeed.Method):
        return {name: parameter for name, parameter in vars(value).items() if parameter is not None}
    if sparse.issparse(value):
        rows = (value[[index]] for index in range(value.shape[0]))
        return [{"indices": row.indices, "values": row.data, "dimensions": row.shape[1]} for row in rows]
    return value.tolist()


def convert_grades(grades):
    return [{"id": item_id, "grade": grade} for item_id, grade in grades.items()]


class HttpClient:
    def __init__(self, address, api_key=None):
        self.address, self.headers = address, {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def call_route(self, method, path, body=None, headers=()):
        response = send_request(self.address, method, f"/v1{path}", body, self.headers | dict(headers))
        if response.status != 200:
            error_type = ERROR_TYPES.get(response.status, relfeed.RelfeedError)
            raise error_type(response.json["message"], response.json["reason"], response.json["retry_after"])
        if response.json is None:
            return response.body
        return json.loads(response.body, object_hook=lambda fields: SimpleNamespace(**fields))

    def rerank(self, vectors, ids=None, **arguments):
        return self.call_route("POST", "/rerank", describe_items(vectors, ids) | arguments)

    def create_session(self, vectors, ids=None, **arguments):
        return self.session(self.call_route("POST", "/sessions", describe_items(vectors, ids) | arguments).id)

    def import_session(self, path):
        headers = {"Content-Type": "application/octet-stream"}
        return self.session(self.call_route("POST", "/sessions/import", Path(path).read_bytes(), headers).id)

    def session(self, session_id):
        return HttpSession(self, session_id)

    def list_sessions(self):
        return self.call_route("GET", "/sessions").sessions

    def create_collection(self, name, vectors, ids=None):
        self.call_route("POST", "/collections", {"name": name, "vectors": vectors, "ids": ids})
        return self.collection(name)

    def collection(self, name):
        return HttpCollection(self, name)

    def list_collections(self):
        return self.call_route("GET", "/collections").collections


def describe_items(vectors, ids):
    return {"collection" if isinstance(vectors, str) else "vectors": vectors, "ids": ids}


class HttpCollection:
    def __init__(self, client, name):
        self.client, self.path = client, f"/collections/{quote(name, safe='')}"
        vars(self).update(vars(client.call_route("GET", self.path)))

    def upsert_items(self, vectors, ids):
        return self.client.call_route("POST", f"{self.path}/items", describe_items(vectors, ids)).added_count

    def remove_items(self, ids):
        return self.client.call_route("POST", f"{self.path}/items/remove", {"ids": ids}).removed_count

    def delete(self):
        self.client.call_route("DELETE", self.path)


class HttpSession:
    def __init__(self, client, session_id):
        self.client, self.id = client, session_id

    def post_json(self, suffix, **body):
        return self.client.call_route("POST", f"/sessions/{self.id}{suffix}", body)

    def get_resource(self, suffix, **query):
        return self.client.call_route("GET", f"/sessions/{self.id}{suffix}?{urlencode(query)}")

    def select_informative(self, count=5, **arguments):
        return self.post_json("/questions", count=count, **arguments)

    def submit_feedback(self, graded=None, **arguments):
        return self.post_json("/feedback", graded=graded and convert_grades(graded), **arguments).state

    def step(self, relevant=(), irrelevant=()):
        return self.post_json("/feedback", relevant=relevant, irrelevant=irrelevant, select={}, rank={})

    def rank(self, limit=20, **arguments):
        return self.post_json("/rank", limit=limit, **arguments)

    def refined_query(self):
        return self.rank(0, include_refined_query=True).refined_query

    def score_vectors(self, vectors):
        return self.post_json("/score", vectors=vectors)

    def check_recall(self, **arguments):
        return self.get_resource("/recall", **arguments)

    def add_candidates(self, vectors, ids=None, **arguments):
        return self.post_json("/candidates", vectors=vectors, ids=ids, **arguments).added

    def remove_candidates(self, ids):
        return self.post_json("/candidates/remove", ids=ids).removed_count

    def feedback(self):
        return {label.id: label.grade for label in self.get_resource("/feedback").feedback}

    def list_feedback_events(self):
        return self.get_resource("/events").events

    def info(self):
        return self.get_resource("")

    def export(self, path):
        Path(path).write_bytes(self.get_resource("/export"))

    def delete(self):
        self.client.call_route("DELETE", f"/sessions/{self.id}")
