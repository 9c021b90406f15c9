"""Parses the compose files with Compose, and runs their commands and settings as local processes."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import relfeed
from tests.servers import ROOT, Process, Server, find_executable, find_free_port, wait_until


@pytest.fixture
def config(tmp_path):
    """The configuration of a copy of deploy/, with secrets created as docs/deploy.md says."""
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy", ignore=shutil.ignore_patterns("secrets"))
    [commands] = re.findall(r"```sh\n(mkdir .*?)docker compose", (ROOT / "docs/deploy.md").read_text(), re.S)
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, check=True)
    return parse_config(tmp_path)


def parse_config(project_directory, *flags):
    command = [
        find_executable("docker-compose"),
        "-f",
        "deploy/compose.yaml",
        *flags,
        "config",
        "--format",
        "json",
    ]
    return json.loads(subprocess.check_output(command, cwd=project_directory))


def substitute_host_paths(text, config):
    """Return `text` as a container receives it, with the secrets' paths on this host."""
    directory = Path(config["secrets"]["api-keys"]["file"]).parent
    return text.replace("$$", "$").replace("/run/secrets", str(directory))


class ComposedRedis(Process):
    def __init__(self, directory, config):
        super().__init__(directory)
        self.port, service = find_free_port(), config["services"]["redis"]
        *shell, script = service["command"]
        self.command = [
            *shell,
            f"{substitute_host_paths(script, config)} --bind 127.0.0.1 --port {self.port}",
        ]
        self.health_command = substitute_host_paths(service["healthcheck"]["test"][1], config).replace(
            "-cli", f"-cli -p {self.port}"
        )
        self.env = os.environ | {
            "PATH": f"{Path(find_executable('redis-server')).parent}:{os.environ['PATH']}"
        }

    def is_healthy(self):
        return not subprocess.run(
            ["sh", "-c", self.health_command], env=self.env, capture_output=True
        ).returncode

    def start(self):
        self.spawn_process(self.command, self.env)
        wait_until(lambda: self.process.poll() is not None or self.is_healthy())


def test_compose_publishes_only_replicas_on_loopback(config):
    published = {
        name: [(port["host_ip"], port["published"]) for port in service.get("ports", [])]
        for name, service in config["services"].items()
    }
    assert published == {
        "redis": [],
        "relfeed-1": [("127.0.0.1", "50051")],
        "relfeed-2": [("127.0.0.1", "50052")],
    }


def test_compose_http_file_adds_port_to_each_replica():
    services = parse_config(ROOT, "-f", "deploy/compose.http.yaml")["services"]
    for name, grpc_port, http_port in (("relfeed-1", "50051", "8080"), ("relfeed-2", "50052", "8081")):
        environment = services[name]["environment"]
        assert "RELFEED_API_KEYS_FILE" in environment
        assert {(port["host_ip"], port["published"], port["target"]) for port in services[name]["ports"]} == {
            ("127.0.0.1", grpc_port, 50051),
            ("127.0.0.1", http_port, int(environment["RELFEED_HTTP_PORT"])),
        }


def test_compose_replicas_share_feedback_after_redis_restart(config, tmp_path):
    key = Path(config["secrets"]["api-keys"]["file"]).read_text().strip().partition(":")[2]
    with ComposedRedis(tmp_path / "redis", config) as redis:

        def create_replica(name):
            env = {
                variable: substitute_host_paths(value, config)
                for variable, value in config["services"][name]["environment"].items()
            }
            return Server(
                tmp_path / name, "--redis-url", f"redis://127.0.0.1:{redis.port}", "--workers", 1, env=env
            )

        with create_replica("relfeed-1") as first, create_replica("relfeed-2") as second:
            with relfeed.Client(first.address, api_key=key) as client:
                session = client.create_session([[1, 0], [0, 1]])
                session.submit_feedback(relevant=[1])
            redis.kill()
            assert not redis.is_healthy()
            redis.start()
            with relfeed.Client(second.address, api_key=key) as client:
                assert client.session(session.id).feedback() == {1: 1.0}
            with relfeed.Client(second.address) as anonymous_client, pytest.raises(relfeed.Unauthenticated):
                anonymous_client.list_sessions()


def test_compose_redis_with_empty_password_does_not_start(config, tmp_path):
    Path(config["secrets"]["redis-password"]["file"]).write_text("\n")
    with ComposedRedis(tmp_path / "redis", config) as redis:
        assert redis.process.poll()
        assert "redis-password is empty" in redis.log
