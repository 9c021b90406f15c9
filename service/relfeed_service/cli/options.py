"""Command-line options that several commands share."""

import argparse
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from relfeed_service.cli import CommandError
from relfeed_service.server.config import parse_positive_int
from relfeed_service.tools.target import Target, start_private_server

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_server_options(parser: argparse.ArgumentParser, workers_help: str) -> None:
    add = parser.add_argument_group("the server (by default a private one)").add_argument
    add("--target", metavar="HOST:PORT", help="or a comma-separated list; the API key is in RELFEED_API_KEY")
    add("--workers", type=make_range_parser(parse_positive_int, 1, 64), metavar="N", help=workers_help)
    add("--tls", action=argparse.BooleanOptionalAction, help="--no-tls sends the API key unencrypted")
    add("--tls-ca", type=Path, metavar="PEM", help="the CA certificate that verifies the server")
    add("--tls-cert", type=Path, metavar="PEM", help="with --tls-key, for mutual TLS")
    add("--tls-key", type=Path, metavar="PEM")
    add("--tls-server-name", metavar="NAME", help="the name in the server's certificate")


def open_target(args: argparse.Namespace, stack: ExitStack) -> Target:
    """Return the server that `--target` names, or start a private one that `stack` stops."""
    import relfeed

    tls_options = (args.tls_ca, args.tls_cert, args.tls_key, args.tls_server_name)
    if any(tls_options) and args.tls is False:
        raise CommandError("--no-tls cannot be combined with the other TLS flags")
    tls = relfeed.Tls(*tls_options) if any(tls_options) else args.tls
    if args.target is not None:
        return Target(args.target, os.environ.get("RELFEED_API_KEY"), tls)
    if tls:
        raise CommandError("the TLS flags require --target")
    return stack.enter_context(start_private_server(args.workers))


def make_range_parser(
    parse: Callable[[str], float], minimum: float, maximum: float = math.inf
) -> Callable[[str], float]:
    def parse_in_range(text: str) -> float:
        try:
            value = parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if not minimum <= value <= maximum:
            bounds = f"from {minimum:g} to {maximum:g}" if maximum < math.inf else f"{minimum:g} or more"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return parse_in_range


def make_output_path_parser(*suffixes: str) -> Callable[[str], Path]:
    """Return a parser that rejects an unwritable path, or one without any of `suffixes`, before the run."""

    def parse_output_path(text: str) -> Path:
        path = Path(text)
        if suffixes and path.suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text!r} must end in {', '.join(suffixes)}")
        if text != "-" and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
        return path

    return parse_output_path
