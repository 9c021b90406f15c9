"""`relfeed explore`"""

import argparse
import os
import signal
import sys
from pathlib import Path

from relfeed_service.cli import CommandError
from relfeed_service.cli.embed import add_feature_options, embed_with_summary
from relfeed_service.server.config import parse_port


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, nargs="?", metavar="DIRECTORY", help="default: images of digits"
    )
    parser.add_argument("--port", type=parse_port, default=0, help="on loopback (default: a free port)")
    parser.add_argument("--no-browser", action="store_true", help="only print the page's address")
    add_feature_options(parser)


def run_command(args: argparse.Namespace) -> int:
    import logging
    import secrets
    import socket

    from platformdirs import user_data_path
    from waitress.server import create_server

    import relfeed
    from relfeed_service.tools.explore.app import MAX_UPLOAD_BYTES, create_app
    from relfeed_service.tools.explore.gallery import DigitGallery, DirectoryGallery
    from relfeed_service.tools.explore.saved_searches import SavedSearches

    if not args.directory and (args.features or args.model):
        raise CommandError("--features and --model require a DIRECTORY")
    try:
        listener = socket.create_server(("127.0.0.1", args.port))  # fail before embedding, which is slow
    except OSError as error:
        raise CommandError(f"cannot listen on port {args.port}: {os.strerror(error.errno or 0)}") from None
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # shut down cleanly when the terminal closes
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a page of thumbnails always queues

    data_directory = user_data_path("relfeed")
    explore_directory, labels_directory = data_directory / "explore", data_directory / "labels"
    with listener:
        gallery = DirectoryGallery(embed_with_summary(args)) if args.directory else DigitGallery()
        with relfeed.Client(data_directory=explore_directory / "store") as client:
            searches = SavedSearches(client, gallery, explore_directory / "searches", labels_directory)
            root_path = f"/{secrets.token_urlsafe(12)}/"
            app = create_app(gallery, searches, root_path)
            server = create_server(app, sockets=[listener], max_request_body_size=MAX_UPLOAD_BYTES + 1)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}{root_path}"
            print(f"Your searches are kept in {explore_directory}")
            print(f"Your labels are also written to {labels_directory}")
            print(f"Open {url}\nCtrl-C stops it.", flush=True)
            if not args.no_browser:
                _open_browser(url)
            server.run()
    return 0


def _open_browser(url: str) -> None:
    import threading
    import webbrowser

    # Without a desktop, a text browser would take over the terminal.
    if sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
