"""A real, temporary PostgreSQL with pgvector on a free loopback port."""

import os
import pwd
import secrets
import shutil
import signal
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.servers import find_executable, find_free_port, wait_until


def _get_unprivileged_launcher(directory):
    """PostgreSQL can't run as root. Return a command prefix, and options for Popen."""
    if os.geteuid():
        return [], {}
    nobody = pwd.getpwnam("nobody")
    if not all(parent.stat().st_mode & stat.S_IXOTH for parent in Path(find_executable("postgres")).parents):
        return ["unshare", f"--map-user={nobody.pw_uid}"], {}  # other users can't enter a clone in /root
    shutil.chown(directory, nobody.pw_uid)
    return [], {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@contextmanager
def start_postgres():
    """Yield the server's URL."""
    with tempfile.TemporaryDirectory(prefix="relfeed-postgres-") as directory:
        prefix, user_options = _get_unprivileged_launcher(directory)
        password = secrets.token_hex(16)
        port = find_free_port()
        log, password_file = Path(directory, "log"), Path(directory, "password")
        password_file.write_text(password)
        password_file.chmod(0o644)
        setup = [*prefix, find_executable("initdb"), "data", "--no-sync", "--no-locale", "--encoding=UTF8"]
        setup += ["--username=postgres", "--auth=scram-sha-256", f"--pwfile={password_file}"]
        subprocess.run(setup, check=True, stdout=subprocess.DEVNULL, cwd=directory, **user_options)
        command = [
            *prefix,
            find_executable("postgres"),
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
            "-F",
        ]
        with (
            log.open("w") as output,
            subprocess.Popen(command, stderr=output, cwd=directory, **user_options) as process,
        ):
            try:
                wait_until(lambda: "ready to accept" in log.read_text() or process.poll() is not None)
                assert process.poll() is None, log.read_text()
                url = f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres"
                with psycopg.connect(url) as connection:
                    connection.execute("CREATE EXTENSION vector")
                yield url
            finally:
                process.send_signal(signal.SIGQUIT)
