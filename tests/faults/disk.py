"""A small file system that a test can fill: a tmpfs in a private mount namespace, which needs no root."""

import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.servers import Process, find_executable, wait_until


class SmallDisk(Process):
    """A process that runs under `enter_command` sees it at `mount_path`, and the test at `path`."""

    def __init__(self, directory, size):
        super().__init__(directory)
        self.mount_path, self._size = self.directory / "mount", size
        self.mount_path.mkdir()

    def start(self):
        script = f'mount -t tmpfs -o size={self._size} tmpfs "$0" && echo mounted && exec sleep infinity'
        options = ("--map-root-user", "--mount")
        self.spawn_process([find_executable("unshare"), *options, "sh", "-c", script, self.mount_path])
        wait_until(lambda: "mounted" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        pid = self.process.pid
        self.path = Path(f"/proc/{pid}/root{self.mount_path}")
        self.enter_command = [find_executable("nsenter"), f"-t{pid}", "-U", "-m", "--preserve-credentials"]

    @property
    def free_bytes(self):
        return shutil.disk_usage(self.path).free

    def consume_free_space(self):
        consume_free_space(self.path)

    @contextmanager
    def keep_full(self):
        self.consume_free_space()
        try:
            yield
        finally:
            (self.path / "filler").unlink()


def consume_free_space(directory):
    with (directory / "filler").open("ab") as file, suppress(OSError):
        os.posix_fallocate(file.fileno(), file.tell(), shutil.disk_usage(directory).free)
