"""Importing the SDK and starting each command, beside importing grpc and numpy."""

import argparse
import subprocess
import sys
import tempfile

from tests.benchmarks.harness import Timings
from tests.benchmarks.targets import check_maximum, print_results
from tests.servers import RELFEED, Server

BASELINE = "import grpc, numpy"
SUBCOMMANDS = ["serve", "demo", "evaluate", "loadtest", "embed", "explore", "backup", "restore"]
COMMANDS = {
    BASELINE: [sys.executable, "-c", BASELINE],
    "import relfeed": [sys.executable, "-c", "import relfeed"],
    "relfeed --help": [RELFEED, "--help"],
    **{f"relfeed {name} --help": [RELFEED, name, "--help"] for name in SUBCOMMANDS},
}
IN_PROCESS_SCRIPT = "import relfeed; relfeed.Client(':memory:').rerank([[1, 0], [0, 1]], query=[1, 0])"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10)
    repeat_count, timings = parser.parse_args().repeats, Timings()

    def time_command(name, command):
        with timings.measure(name):
            subprocess.run(command, check=True, capture_output=True)

    for _ in range(repeat_count):
        for name, command in COMMANDS.items():
            time_command(name, command)
    for _ in range(min(repeat_count, 3)):
        with (
            tempfile.TemporaryDirectory() as directory,
            timings.measure("relfeed serve, until it listens"),
            Server(directory),
        ):
            pass
        time_command("a script's first rerank in process", [sys.executable, "-c", IN_PROCESS_SCRIPT])
    time_command("relfeed demo", [RELFEED, "demo"])
    timings.print_table("Starting up")
    ratios = {
        name: timings.get_median(name) / timings.get_median(BASELINE) for name in COMMANDS if name != BASELINE
    }
    return print_results(
        *(check_maximum(f"{name} / {BASELINE}", ratio, 1.5) for name, ratio in ratios.items())
    )


if __name__ == "__main__":
    sys.exit(main())
