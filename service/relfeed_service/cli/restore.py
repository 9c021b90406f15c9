"""`relfeed restore`: make a backup the SQLite store of a data directory."""

import argparse

from relfeed_service.cli import CommandError, backup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    backup.add_arguments(parser)
    parser.add_argument("--replace", action="store_true", help="discard the store that the directory has")


def run_command(args: argparse.Namespace) -> int:
    from relfeed_service.domain.errors import ServiceError
    from relfeed_service.storage.sqlite_backup import BackupError, restore_backup

    data_directory = backup.get_data_directory(args)
    try:
        restore_backup(args.file, data_directory, args.replace)
    except (BackupError, ServiceError) as error:
        raise CommandError(error) from None
    print(f"Restored {args.file} to {data_directory}")
    return 0
