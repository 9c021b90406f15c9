"""Real, temporary servers on free loopback ports."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import redis

ROOT = Path(__file__).parents[1]
RELFEED = str(Path(sys.executable).with_name("relfeed"))
DURABLE_OPTIONS = ("--appendonly", "yes", "--appendfsync", "always")
# Below the ephemeral range, so the kernel never gives a port away while its server starts or restarts.
_PORT_BLOCKS = [range(start, start + 500) for start in range(20_000, 32_500, 500)]


def find_executable(name):
    """Return the path of the executable in .tools, where `make test` installs it, or else on PATH."""
    path = shutil.which(name, path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    assert path, f"{name} is missing: `make test` installs it"
    return path


def is_port_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def _generate_free_ports():
    """Each process claims a block of ports, by listening on the first of them until it exits."""
    for lock_port, *ports in _PORT_BLOCKS:
        with suppress(OSError), socket.create_server(("127.0.0.1", lock_port)):
            yield from filter(is_port_free, itertools.cycle(ports))


_free_ports = _generate_free_ports()


def find_free_port():
    return next(_free_ports)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout} s"
        time.sleep(0.02)
    return result


class Process:
    """Runs for the duration of a `with` block, in which it can be killed and restarted."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.process, self.command_prefix = None, []

    def spawn_process(self, command, env=None):
        command = [*self.command_prefix, *command]
        with (self.directory / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.directory, env=env, start_new_session=True
            )

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def kill(self):
        """Send SIGKILL to the process and all its children."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def pause(self):
        os.killpg(self.process.pid, signal.SIGSTOP)

    def resume(self):
        os.killpg(self.process.pid, signal.SIGCONT)

    @contextmanager
    def keep_paused(self):
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        return self.process.wait(60)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()


class Redis(Process):
    def __init__(self, directory, *options, durable=True, binary="redis-server"):
        super().__init__(directory)
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self.command = [find_executable(binary), "--bind", "127.0.0.1", "--port", str(self.port)]
        self.command += ["--save", "", *(DURABLE_OPTIONS if durable else ()), *map(str, options)]

    def start(self):
        self.spawn_process(self.command)
        wait_until(lambda: "eady to accept" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def kill(self):
        self.client.close()
        super().kill()


class RedisCluster:
    """Three primaries, without replicas."""

    def __init__(self, directory):
        self.bus_ports = [find_free_port() for _ in range(3)]
        self.nodes = [
            Redis(Path(directory, str(port)), "--cluster-enabled", "yes", "--cluster-port", port)
            for port in self.bus_ports
        ]
        self.url = self.nodes[0].url

    def __enter__(self):
        for index, node in enumerate(self.nodes):
            node.start()
            slots = (16384 * index // 3, 16384 * (index + 1) // 3 - 1)
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, self.bus_ports[0])
        wait_until(lambda: all("Cluster state changed: ok" in node.log for node in self.nodes))
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()


class Server(Process):
    """`relfeed serve`, by default with one worker and SQLite in `directory`. A restart keeps the port."""

    def __init__(self, directory, *flags, env=None):
        super().__init__(directory)
        self.port, self.flags = find_free_port(), list(map(str, flags))
        store = {} if "--redis-url" in self.flags else {"RELFEED_DATA_DIR": str(self.directory / "data")}
        defaults = {"RELFEED_WORKERS": "1", "RELFEED_CACHE_DIR": str(self.directory / "cache")}
        self.env = os.environ | defaults | store | (env or {})

    def start(self):
        wait_until(lambda: is_port_free(self.port))  # killed workers may outlive their supervisor briefly
        self.spawn_process([RELFEED, "serve", "--port", str(self.port), *self.flags], self.env)
        wait_until(lambda: "listening on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        record = json.loads(next(line for line in self.log.splitlines() if "listening on" in line))
        self.address, self.admin_address = f"127.0.0.1:{self.port}", record["admin_address"]
        self.http_address = record["http_address"]
