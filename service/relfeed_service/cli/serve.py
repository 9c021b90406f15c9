"""`relfeed serve`"""

import argparse
import os
import signal
from queue import SimpleQueue

from relfeed_service.cli import CommandError
from relfeed_service.server.config import OPTIONS, ServerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag has an environment variable: --redis-url is RELFEED_REDIS_URL. The flag takes precedence."
    )
    for name, (flag, _, value_type, help_text) in OPTIONS.items():
        if flag and value_type.metavar:
            parser.add_argument(flag, dest=name, metavar=value_type.metavar, help=help_text)
        elif flag:
            parser.add_argument(flag, dest=name, action="store_const", const="true", help=help_text)


def parse_settings(args: argparse.Namespace) -> ServerSettings:
    """Return the settings from the flags in `args` and from the environment."""
    # A flag that selects one store also overrides the variable that selects the other.
    overridden = {"data_dir": args.redis_url, "redis_url": args.data_dir}
    values = {}
    for name, option in OPTIONS.items():
        source, text = option.flag, getattr(args, name, None)
        if text is None and not overridden.get(name):
            source, text = option.variable, os.environ.get(option.variable) or None
        if text is not None:
            try:
                values[name] = option.value_type.parse(text)
            except ValueError as error:
                raise CommandError(f"{source} is {text!r}: {error}") from None
    return ServerSettings(**values)


def run_command(args: argparse.Namespace) -> int:
    settings = parse_settings(args)

    # A queue, so that a SIGHUP during startup or during a reload is handled afterwards.
    reload_requests = SimpleQueue[int]()
    signal.signal(signal.SIGHUP, lambda signal_number, _: reload_requests.put(signal_number))

    from relfeed_service.server.supervisor import Supervisor
    from relfeed_service.server.telemetry import configure_logging

    configure_logging(settings.log_level)
    try:
        with Supervisor(settings) as supervisor:
            try:
                while True:
                    reload_requests.get()
                    supervisor.reload_credentials()
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not interrupt the drain
    except KeyboardInterrupt:
        return 0
