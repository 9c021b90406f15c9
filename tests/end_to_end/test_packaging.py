"""A built wheel, installed outside the checkout with no extras."""

import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from tests.servers import ROOT

LOOP = """
import sys, relfeed
session = relfeed.Client(sys.argv[1]).create_session([[1, 0], [0, 1], [1, 1]], query=[1, 0])
print(session.step(irrelevant=[0]).ranking.total)
"""


def run_command(*command, check=True):
    return subprocess.run(command, check=check, capture_output=True, text=True, cwd="/", timeout=600)


@pytest.fixture(scope="module")
def plain_venv(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    run_command(sys.executable, "-m", "venv", "--without-pip", directory)
    options = ["--python", directory / "bin/python", "--constraint", ROOT / "requirements.txt"]
    run_command(
        sys.executable, "-m", "uv", "pip", "install", "--reinstall-package", "relfeed", *options, ROOT
    )
    return directory


def test_plain_install_has_only_grpcio_protobuf_and_numpy(plain_venv, server):
    installed = {path.name.split("-")[0] for path in plain_venv.glob("lib/*/site-packages/*.dist-info")}
    # grpcio requires typing_extensions.
    assert installed == {"relfeed", "numpy", "protobuf", "grpcio", "typing_extensions"}
    assert run_command(plain_venv / "bin/python", "-c", LOOP, server.address).stdout == "2\n"


@pytest.mark.parametrize(
    ("command", "extra"), [("serve", "server"), ("demo", "server"), ("explore", "explore")]
)
def test_command_without_extra_names_extra(plain_venv, command, extra):
    assert command in run_command(plain_venv / "bin/relfeed", command, "--help").stdout
    result = run_command(plain_venv / "bin/relfeed", command, check=False)
    assert result.returncode == 1
    assert f"relfeed[{extra}]" in result.stderr
    assert "Traceback" not in result.stderr


def test_wheel_includes_page_and_type_marker(plain_venv):
    (packages,) = plain_venv.glob("lib/*/site-packages")
    assert list(packages.glob("relfeed_service/**/*.html"))
    assert (packages / "relfeed/py.typed").exists()


@pytest.mark.parametrize(("python_version", "has_cvxpy"), [("3.14", True), ("3.15", False)])
def test_server_extra_requires_cvxpy_only_where_it_has_wheels(python_version, has_cvxpy):
    environment = {"extra": "server", "python_version": python_version}
    requirements = map(Requirement, requires("relfeed"))
    assert any(r.name == "cvxpy" and r.marker.evaluate(environment) for r in requirements) == has_cvxpy
