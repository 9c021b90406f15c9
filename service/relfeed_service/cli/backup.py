"""`relfeed backup`: copy the SQLite store to one file, also while it is being served."""

import argparse
import os
from pathlib import Path

from relfeed_service.cli import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the backup file")
    parser.add_argument(
        "--data-dir",
        type=Path,
        metavar="PATH",
        dest="data_directory",
        default=os.environ.get("RELFEED_DATA_DIR") or None,
        help="the SQLite store, as for `relfeed serve`; or set RELFEED_DATA_DIR",
    )


def get_data_directory(args: argparse.Namespace) -> Path:
    from relfeed_service.server.storage import resolve_data_directory

    if os.environ.get("RELFEED_REDIS_URL") and not args.data_directory:
        raise CommandError("RELFEED_REDIS_URL is set: use Redis's own backups, or pass --data-dir")
    return resolve_data_directory(args.data_directory)


def run_command(args: argparse.Namespace) -> int:
    from relfeed_service.domain.errors import ServiceError
    from relfeed_service.storage.sqlite_backup import BackupError, create_backup

    data_directory = get_data_directory(args)
    try:
        create_backup(data_directory, args.file)
    except (BackupError, ServiceError) as error:
        raise CommandError(error) from None
    print(f"Backed up {data_directory} to {args.file} ({args.file.stat().st_size:,} bytes)")
    return 0
