"""`relfeed demo`"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It starts a private server on loopback, downloads nothing and leaves no files."


def run_command(args: argparse.Namespace) -> int:
    from relfeed_service.tools.demo import generate_output
    from relfeed_service.tools.target import start_private_server

    with start_private_server() as server, server.create_client() as client:
        print(f"Started a private relfeed server at {server.address}.")
        for line in generate_output(client):
            print(line, flush=True)
    return 0
