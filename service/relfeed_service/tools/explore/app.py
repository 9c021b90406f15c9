"""The HTTP routes of the page."""

import io
import random
import threading
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import Any

from flask import Blueprint, Flask, Response, abort, current_app, request
from PIL import Image
from werkzeug.exceptions import HTTPException

import relfeed
from relfeed import Id
from relfeed_service.tools.explore import csv_files
from relfeed_service.tools.explore.feedback_loop import Labels, Matches
from relfeed_service.tools.explore.gallery import Gallery
from relfeed_service.tools.explore.request_security import add_request_checks
from relfeed_service.tools.explore.saved_searches import (
    SavedSearches,
    Search,
    SearchNotFoundError,
    SearchRecord,
)
from relfeed_service.tools.images import ImageError
from relfeed_service.tools.images.decoding import decode_image

type Json = dict[str, Any]

MAX_UPLOAD_BYTES = 64 << 20
METHOD_TITLES = {
    "auto": "Auto (default)",
    "claprid": "CLapRID",
    "covted": "CovTED",
    "svm_active": "SVM active",
    "bmpm": "BMPM",
    "mpm": "MPM",
    "laprls": "LapRLS",
    "svm": "SVM",
    "rocchio": "Rocchio",
}
_PAGE_SIZE = 48
_MAX_SIDES = {"small": 360, "large": 1400}


def create_app(gallery: Gallery, searches: SavedSearches, root_path: str) -> Flask:
    """Return an app that serves every route under the secret `root_path`."""
    routes, blueprint, lock = _Routes(gallery, searches), Blueprint("page", __name__), threading.Lock()

    def add_locked_route(http_method: str, rule: str, handler: Callable[..., Any]) -> None:
        @blueprint.route(rule, methods=[http_method])
        @wraps(handler)
        def handle_with_lock(**arguments: str) -> Any:
            with lock:
                return handler(**arguments)

    blueprint.get("/")(routes.get_page)
    blueprint.get("/images/<int:index>/<any(small, large):size>")(routes.get_image)
    blueprint.get("/searches/<key>/query")(routes.get_uploaded_query)
    add_locked_route("GET", "/gallery", routes.get_gallery)
    add_locked_route("GET", "/searches", routes.list_searches)
    add_locked_route("POST", "/searches", routes.create_search)
    add_locked_route("POST", "/uploads", routes.create_search_from_upload)
    add_locked_route("GET", "/searches/<key>", routes.get_search)
    add_locked_route("DELETE", "/searches/<key>", routes.delete_search)
    add_locked_route("GET", "/searches/<key>/labels.csv", routes.export_labels)
    add_locked_route("GET", "/searches/<key>/matches.csv", routes.export_matches)
    add_locked_route("POST", "/searches/<key>/answer", routes.submit_answer)
    add_locked_route("POST", "/searches/<key>/undo", routes.undo_answer)
    add_locked_route("POST", "/searches/<key>/method", routes.change_method)

    app = Flask(__name__, static_url_path=f"{root_path}static")
    app.register_blueprint(blueprint, url_prefix=root_path)
    for error_type in (HTTPException, SearchNotFoundError, ImageError, relfeed.RelfeedError, OSError):
        app.register_error_handler(error_type, _make_error_response)
    add_request_checks(app, root_path)
    return app


class _Routes:
    def __init__(self, gallery: Gallery, searches: SavedSearches) -> None:
        self._gallery, self._searches = gallery, searches
        self._indices = range(len(gallery.names))
        self._shuffled_names = random.Random(0).sample(gallery.names, len(gallery.names))

    def get_page(self) -> Response:
        return current_app.send_static_file("index.html")

    def get_image(self, index: int, size: str) -> Response:
        if index not in self._indices:
            abort(404, "There is no such image.")
        return _make_jpeg_response(self._gallery.load_image(index, _MAX_SIDES[size]))

    def get_uploaded_query(self, key: str) -> Response:
        if not self._searches.get_record(key).is_upload:
            abort(404, "This search did not start from an upload.")
        return _make_jpeg_response(decode_image(self._searches.get_upload_path(key), _MAX_SIDES["small"]))

    def get_gallery(self) -> Json:
        """Return a random sample of the images whose name contains the parameter `name`."""
        gallery, text, limit = self._gallery, request.args.get("name", "").strip().casefold(), _get_limit()
        matching_names = [name for name in self._shuffled_names if text in name.casefold()]
        names = gallery.fetch_available(
            lambda missing_names: [name for name in matching_names if name not in missing_names],
            lambda names: names[:limit],
        )
        return {
            "title": gallery.title,
            "features": gallery.feature_description,
            "model_hint": gallery.model_hint,
            "count": len(gallery.names),
            "methods": list(METHOD_TITLES.items()),
            "max_upload_bytes": MAX_UPLOAD_BYTES,
            "images": self._make_cards(names[:limit], {}),
            "total": len(names),
        }

    def list_searches(self) -> list[Json]:
        return [
            {
                "key": record.key,
                "query": self._make_query_card(record),
                "answer_count": self._searches.count_labels(record),
            }
            for record in self._searches.list_records()
        ]

    def create_search(self) -> Json:
        return {"key": self._searches.create_search(self._get_requested_name())}

    def create_search_from_upload(self) -> Json:
        return {
            "key": self._searches.create_search(request.args.get("name", "upload")[:255], request.get_data())
        }

    def get_search(self, key: str) -> Json:
        return self._describe_search(self._searches.open_search(key))

    def delete_search(self, key: str) -> Json:
        self._searches.delete_search(key)
        return {}

    def export_labels(self, key: str) -> Response:
        return _make_csv_response(self._searches.open_search(key).format_labels_csv(), f"labels-{key}.csv")

    def export_matches(self, key: str) -> Response:
        """Export the likely matches or, for a method without probabilities, those on the page."""
        search = self._searches.open_search(key)

        def fetch_matches(missing_names: frozenset[Id]) -> Matches:
            matches = search.loop.get_matches(_get_limit(), missing_names)
            if matches.likely_count is None:
                return matches
            return search.loop.get_matches(matches.likely_count, missing_names)

        matches = self._gallery.fetch_available(fetch_matches, _list_match_ids)
        query = self._make_query_card(search.record)
        content = csv_files.format_matches(None if query["id"] is None else query["name"], matches)
        return _make_csv_response(content, f"matches-{key}.csv")

    def submit_answer(self, key: str) -> Json:
        """The label "cleared" withdraws the image's answer."""
        search, name = self._searches.open_search(key), self._get_requested_name()
        label = _get_json_field("label", [*csv_files.GRADES_BY_LABEL, "cleared"], str)
        try:
            if label == "cleared":
                search.loop.clear_label(name)
            else:
                search.loop.set_label(name, csv_files.GRADES_BY_LABEL[label])
        except relfeed.RelfeedError as error:
            abort(503, f"Your answer could not be saved: {error}")
        return self._describe_changed_search(search)

    def undo_answer(self, key: str) -> Json:
        search = self._searches.open_search(key)
        search.loop.undo_last_change()
        return self._describe_changed_search(search)

    def change_method(self, key: str) -> Json:
        self._searches.change_method(key, _get_json_field("method", METHOD_TITLES, str))
        return self.get_search(key)

    def _get_requested_name(self) -> str:
        index: int = _get_json_field("id", self._indices, int)
        return self._gallery.names[index]

    def _describe_changed_search(self, search: Search) -> Json:
        warning = self._searches.write_label_file(search)
        return self._describe_search(search) | {"warning": warning}

    def _describe_search(self, search: Search) -> Json:
        record, loop, labels = search.record, search.loop, search.loop.session.feedback()
        question_ids = self._gallery.fetch_available(loop.get_questions, list)
        matches = self._gallery.fetch_available(
            lambda missing_names: loop.get_matches(_get_limit(), missing_names), _list_match_ids
        )
        match_ids, probabilities = _list_match_ids(matches), matches.probabilities
        return {
            "key": record.key,
            "query": self._make_query_card(record),
            "method": record.method,
            "round": loop.round_number,
            "can_undo": loop.can_undo,
            "questions": self._make_cards(question_ids, labels),
            "answers": self._make_cards(labels, labels),
            "results": [
                card | {"probability": probabilities.get(card["name"])}
                for card in self._make_cards(match_ids, labels)
            ],
            "confirmed_count": len(matches.confirmed_ids),
            "likely_count": matches.likely_count,
            "total": len(matches.confirmed_ids) + matches.ranking.total,
            "fallback_reason": matches.ranking.stand_in,
            "warning": None,
        }

    def _make_cards(self, names: Iterable[Id], labels: Labels) -> list[Json]:
        return [
            {
                "id": (index := self._gallery.indices[name]),
                "name": name,
                "url": f"images/{index}/small" if self._gallery.is_available(name) else None,
                "label": csv_files.LABELS_BY_GRADE[labels[name]] if name in labels else None,
            }
            for name in names
        ]

    def _make_query_card(self, record: SearchRecord) -> Json:
        if not record.is_upload and self._gallery.is_available(record.query_name):
            return self._make_cards([record.query_name], {})[0]
        url = f"searches/{record.key}/query" if record.is_upload else None
        return {"id": None, "name": record.query_name, "url": url, "label": None}


def _list_match_ids(matches: Matches) -> list[Id]:
    return matches.confirmed_ids + matches.ranking.ids


def _get_json_field(name: str, choices: Collection[Any], value_type: type) -> Any:
    body = request.get_json()
    value = body.get(name) if isinstance(body, dict) else None
    if type(value) is not value_type or value not in choices:
        abort(400, f"The field {name} is missing or invalid.")
    return value


def _get_limit() -> int:
    return _PAGE_SIZE * max(1, request.args.get("pages", 1, int))


def _make_jpeg_response(image: Image.Image) -> Response:
    """Encode only the pixels, so that a file's own bytes and metadata never reach the browser."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95, subsampling=0, comment=b"")
    return Response(
        file.getvalue(), mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"}
    )


def _make_csv_response(content: bytes, file_name: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename={file_name}"}
    return Response(content, mimetype="text/csv", headers=headers)


def _make_error_response(error: Exception) -> Response:
    match error:
        case HTTPException():
            message, status = error.description, error.code
        case SearchNotFoundError():
            message, status = "There is no such search. Start a new one.", 404
        case ImageError():
            message, status = f"That file cannot be used: {error}.", 422
        case relfeed.RelfeedError():
            message, status = str(error), 400 if isinstance(error, ValueError) else 503
        case _:
            cause, path = getattr(error, "strerror", error), getattr(error, "filename", None)
            message = f"The search could not be saved or read in {path or 'its directory'}: {cause}."
            status = 503
    return Response(message, status, mimetype="text/plain")
