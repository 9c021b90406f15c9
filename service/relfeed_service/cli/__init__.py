"""The `relfeed` command. Only the selected subcommand's module is imported, so `--help` is fast.

Each module has `add_arguments(parser)`, and `run_command(args)`, which imports the slow dependencies and
returns the exit code.
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple


class _Command(NamedTuple):
    help_text: str
    extra: str  # the optional dependencies that it requires


_COMMANDS = {
    "serve": _Command("run the server", "server"),
    "backup": _Command("copy the SQLite store to a file, also while it is served", "server"),
    "restore": _Command("restore the SQLite store from a backup", "server"),
    "demo": _Command("watch feedback improve a search over images of digits", "server"),
    "evaluate": _Command("compare methods on your own labelled vectors", "server"),
    "loadtest": _Command("measure a server under simulated users", "server"),
    "embed": _Command("convert a directory of images to vectors", "explore"),
    "explore": _Command("search your own images in a local web page", "explore"),
}


class CommandError(Exception):
    """Ends a command with this message and no traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("relfeed", description="Relevance feedback for any retrieval system.")
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=command.help_text, description=command.help_text)
        for name, command in _COMMANDS.items()
    }
    if arguments and arguments[0] in _COMMANDS:
        return _dispatch_command(arguments[0], parsers[arguments[0]], arguments[1:])
    if parser.parse_args(arguments).version:
        print("relfeed", import_module("importlib.metadata").version("relfeed"))
    else:
        parser.print_help()
    return 0


def _dispatch_command(name: str, parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    from relfeed_service.server.config import StartupError

    # SIGTERM raises KeyboardInterrupt, so that `with` blocks clean up.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        module = import_module(f"{__name__}.{name}")
        module.add_arguments(parser)
        return int(module.run_command(parser.parse_args(arguments)))
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        extra = "tracing" if "opentelemetry" in str(error.name) else _COMMANDS[name].extra
        message = f'{error.name} is missing. Install relfeed[{extra}]: in a clone, pip install ".[{extra}]"'
    except Exception as error:
        if not isinstance(
            error, CommandError | StartupError | OSError | import_module("relfeed").RelfeedError
        ):
            raise
        message = str(error)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    print(f"relfeed {name}: {message}", file=sys.stderr)
    return 1
