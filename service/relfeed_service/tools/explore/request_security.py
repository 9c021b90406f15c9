"""Rejects requests from other sites and from other users of the machine."""

import secrets

from flask import Flask, Response, abort, request

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def add_request_checks(app: Flask, root_path: str) -> None:
    """`root_path` is the secret path that every URL starts with."""
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]  # prevents DNS rebinding

    @app.before_request
    def check_request() -> None:
        own_origin = f"http://{request.host}"
        is_cross_site = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        is_navigation = request.path == root_path and request.headers.get("Sec-Fetch-Dest") == "document"
        if request.headers.get("Origin", own_origin) != own_origin or (is_cross_site and not is_navigation):
            abort(403, "Requests from other sites are rejected.")
        if not secrets.compare_digest(f"{request.path}/"[: len(root_path)].encode(), root_path.encode()):
            abort(403, "Open the address that relfeed explore printed. It changes with each start.")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response
