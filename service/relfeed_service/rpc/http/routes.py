"""The route of each RPC, and the OpenAPI description that is generated from the routes."""

import re
from typing import Any, NamedTuple

import msgspec

from relfeed_service.rpc.http import requests, responses

_SESSION = "/v1/sessions/{session_id}"
_COLLECTION = "/v1/collections/{name}"
JSON_TYPE, BINARY_TYPE = "application/json", "application/octet-stream"


class Route(NamedTuple):
    method: str
    path: str  # its parameter has the name of a field of the RPC's request
    rpc_name: str
    summary: str
    request_type: type[requests.Request]
    response_type: type[responses.Response] | None  # None for an exported session
    response_field: str = ""  # if set, `response_type` converts only this field of the RPC's response

    @property
    def is_import(self) -> bool:
        return self.request_type is requests.ImportOptions

    @property
    def has_json_body(self) -> bool:
        """Whether `request_type` describes the body. Otherwise it describes the query string."""
        return self.method == "POST" and not self.is_import


# fmt: off
ROUTES = [
    Route("POST", "/v1/rerank", "Rerank", "Rank items from feedback, and store nothing",
          requests.RerankRequest, responses.RerankResponse),
    Route("POST", "/v1/sessions", "CreateSession", "Create a session",
          requests.CreateSessionRequest, responses.Session, "session"),
    Route("GET", "/v1/sessions", "ListSessions", "List sessions",
          requests.SizedPage, responses.SessionList),
    Route("POST", "/v1/sessions/import", "CreateSession", "Recreate an exported session",
          requests.ImportOptions, responses.Session, "session"),
    Route("GET", _SESSION, "GetSession", "Describe a session",
          requests.Request, responses.Session, "session"),
    Route("DELETE", _SESSION, "DeleteSession", "Delete a session",
          requests.Request, responses.Response),
    Route("GET", f"{_SESSION}/export", "ExportSession", "Download a session as a file",
          requests.Request, None),
    Route("POST", f"{_SESSION}/questions", "SelectInformative", "Select the items most worth judging",
          requests.SelectInformativeRequest, responses.SelectInformativeResponse),
    Route("POST", f"{_SESSION}/feedback", "SubmitFeedback", "Record answers, and optionally select and rank",
          requests.SubmitFeedbackRequest, responses.SubmitFeedbackResponse),
    Route("GET", f"{_SESSION}/feedback", "ListFeedback", "List the current labels",
          requests.Page, responses.LabelList),
    Route("GET", f"{_SESSION}/events", "ListFeedbackEvents", "List the history of answers",
          requests.EventPage, responses.FeedbackEventList),
    Route("POST", f"{_SESSION}/rank", "Rank", "Return a page of the ranking",
          requests.RankRequest, responses.RankResponse),
    Route("GET", f"{_SESSION}/recall", "CheckRecall", "Test whether a target recall is reached",
          requests.CheckRecallRequest, responses.RecallCheck),
    Route("POST", f"{_SESSION}/score", "ScoreVectors", "Score vectors without adding them",
          requests.ScoreVectorsRequest, responses.VectorScores),
    Route("POST", f"{_SESSION}/candidates", "AddCandidates", "Add items to the pool",
          requests.AddCandidatesRequest, responses.AddCandidatesResponse),
    Route("POST", f"{_SESSION}/candidates/remove", "RemoveCandidates", "Erase items from the pool",
          requests.RemoveRequest, responses.RemoveCandidatesResponse),
    Route("POST", f"{_SESSION}/candidates/lookup", "LookUpCandidates", "Return the ids that the pool lacks",
          requests.LookUpCandidatesRequest, responses.LookUpCandidatesResponse),
    Route("POST", "/v1/collections", "CreateCollection", "Create a collection",
          requests.CreateCollectionRequest, responses.Collection, "collection"),
    Route("GET", "/v1/collections", "ListCollections", "List collections",
          requests.SizedPage, responses.CollectionList),
    Route("GET", _COLLECTION, "GetCollection", "Describe a collection",
          requests.Request, responses.Collection, "collection"),
    Route("DELETE", _COLLECTION, "DeleteCollection", "Delete a collection that no session uses",
          requests.Request, responses.Response),
    Route("POST", f"{_COLLECTION}/items", "UpsertItems", "Add items, or replace their vectors",
          requests.UpsertItemsRequest, responses.UpsertItemsResponse),
    Route("POST", f"{_COLLECTION}/items/remove", "RemoveItems", "Erase items from a collection",
          requests.RemoveRequest, responses.RemoveItemsResponse),
]
# fmt: on


def build_openapi_document() -> dict[str, Any]:
    types: list[Any] = [responses.Error]
    types += [route.request_type for route in ROUTES] + [route.response_type for route in ROUTES]
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    contents: dict[Any, Any] = {
        json_type: {JSON_TYPE: {"schema": reference}} if json_type else {BINARY_TYPE: {}}
        for json_type, reference in zip(types, references, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", route.path)
        ]
        if not route.has_json_body:
            properties = schemas[route.request_type.__name__]["properties"]
            parameters += [
                {"name": name, "in": "query", "schema": value} for name, value in properties.items()
            ]
        operation = paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": "ImportSession" if route.is_import else route.rpc_name,
            "summary": route.summary,
            "parameters": parameters,
            "responses": {
                "200": {"description": "Success", "content": contents[route.response_type]},
                "default": {"description": "Failure", "content": contents[responses.Error]},
            },
        }
        if route.method == "POST":
            operation["requestBody"] = {"content": contents[None if route.is_import else route.request_type]}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "relfeed",
            "version": "1",
            "summary": "Relevance feedback for any retrieval system",
        },
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"apiKey": []}, {}],
    }
