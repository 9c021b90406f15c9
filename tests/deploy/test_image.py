"""Checks of the image that need no container engine."""

import json
import os
import re
import subprocess
import sys
import tomllib

import yaml
from packaging.requirements import Requirement

from tests.servers import ROOT, Server

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def read_pins(path):
    return dict(re.findall(r"(?m)^([\w.-]+)==([\w.]+)", (ROOT / path).read_text()))


def test_image_pins_satisfy_runtime_extra_and_match_tested_versions():
    pinned, tested = read_pins("deploy/requirements.txt"), read_pins("requirements.txt")
    for requirement in map(
        Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["runtime"]
    ):
        assert pinned[requirement.name] in requirement.specifier
        assert pinned[requirement.name] == tested[requirement.name]


def test_chart_app_version_matches_project():
    assert (
        yaml.safe_load((ROOT / "deploy/helm/relfeed/Chart.yaml").read_text())["appVersion"]
        == PROJECT["version"]
    )


def test_image_health_check_fails_only_for_stopped_server(tmp_path):
    _, *arguments = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", DOCKERFILE)[1])
    with Server(tmp_path, "--admin-port", 0) as server:
        env = os.environ | {"RELFEED_ADMIN_PORT": server.admin_address.rpartition(":")[2]}
        assert subprocess.run([sys.executable, *arguments], env=env).returncode == 0
    assert subprocess.run([sys.executable, *arguments], env=env, capture_output=True).returncode == 1
