import json
import os
import pty
import re
import shlex
import signal
import subprocess
import termios
from contextlib import contextmanager, suppress

import psutil
import pytest

import relfeed
from relfeed_service.cli import main
from tests.faults.deployment import create_certificates
from tests.faults.proxy import Proxy
from tests.servers import RELFEED, ROOT, Redis, Server, wait_until

SMALL_LOAD_FLAGS = ("--items", "100", "--dimensions", "8", "--rounds", "2", "--users", "4")
API_KEY = "load-0123456789abcdef"


@pytest.fixture(scope="module")
def redis_proxy(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as store, Proxy(store.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def server(tmp_path_factory, redis_proxy):
    url = f"redis://{redis_proxy.address}?socket_timeout=120"
    with Server(tmp_path_factory.mktemp("server"), "--redis-url", url, "--log-level", "debug") as running:
        yield running


@contextmanager
def start_loadtest(*flags, stderr=subprocess.PIPE):
    command = [RELFEED, "loadtest", *SMALL_LOAD_FLAGS, "--json", "-", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for_report(process):
    stdout, errors = process.communicate(timeout=120)
    assert b"Traceback" not in (errors or b"")
    return process.returncode, json.loads(stdout)


def run_loadtest(*flags):
    with start_loadtest(*flags) as process:
        return wait_for_report(process)


def test_loadtest_private_server_reports_every_rpc(tmp_path, capsys):
    files = ["--json", str(tmp_path / "load.json"), "--plot", str(tmp_path / "load.PNG")]
    assert main(["loadtest", *SMALL_LOAD_FLAGS, "--workers", "1", "--duration", "6", *files]) == 0
    report, table = json.loads((tmp_path / "load.json").read_text()), capsys.readouterr().out
    assert set(report["rpcs"]) == {
        "CreateSession",
        "SelectInformative",
        "SubmitFeedback",
        "Rank",
        "DeleteSession",
    }
    for rpc, statistics in report["rpcs"].items():
        assert rpc in table and statistics["ok"] and not statistics["errors"]
        assert list(statistics["latency_ms"].values()) == sorted(statistics["latency_ms"].values())
    assert len(report["timeline"]) == 6
    assert (tmp_path / "load.PNG").read_bytes().startswith(b"\x89PNG")


def test_loadtest_released_flags_reach_json_report(server):
    expected = {
        "workload": "health",
        "users": 3,
        "duration": 2.5,
        "rate": None,
        "think": 0.01,
        "processes": 1,
        "timeout": 20,
        "items": 11,
        "dimensions": 12,
        "method": "svm",
        "rounds": 13,
    }
    flags = [f"--{name}={value}" for name, value in expected.items() if value]
    thresholds = ["--max-errors=5", "--max-p50=0", "--max-p99=0", "--min-rate=1e9"]
    exit_code, report = run_loadtest("--target", server.address, *flags, *thresholds)
    assert (exit_code, report["load"]) == (3, expected)
    assert re.findall(r"--[\w-]+", " ".join(report["missed"])) == ["--max-p50", "--max-p99", "--min-rate"]


def test_loadtest_docs_name_every_flag_and_examples_run(tmp_path, monkeypatch, capsys):
    docs = (ROOT / "docs/loadtest.md").read_text()
    with pytest.raises(SystemExit):
        main(["loadtest", "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert flags and {flag for flag in flags if f"`{flag}`" not in docs} == set()
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"^relfeed (loadtest .*)", docs, re.MULTILINE):
        assert main([*shlex.split(example), *SMALL_LOAD_FLAGS, "--workers", "1", "--max-errors", "100"]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"load.json", "load.png"}


def test_loadtest_open_loop_counts_match_server_log(server, client):
    def count_served():
        return server.log.count("SubmitFeedback: OK")

    before = count_served()
    _, report = run_loadtest(
        "--target", server.address, "--workload", "rounds", "--rate", 50, "--duration", 2
    )
    assert list(report["rpcs"]) == ["SubmitFeedback"]
    rounds = report["rpcs"]["SubmitFeedback"]
    assert rounds["ok"] + report["unsent"] == 100
    assert (count_served() - before, rounds["errors"]) == (rounds["ok"], {})
    assert client.list_sessions() == []


def test_loadtest_open_loop_latency_starts_at_scheduled_time(server):
    """One user cannot sustain the rate, so the last call starts almost the entire duration late."""
    flags = ("--workload", "health", "--users", 1, "--rate", 1e6, "--duration", 2)
    exit_code, report = run_loadtest("--target", server.address, *flags)
    checks = report["rpcs"]["Check"]
    assert checks["latency_ms"]["max"] > 1000
    assert checks["ok"] + report["unsent"] == 2_000_000
    assert exit_code == 3 and "--max-errors" in report["missed"][0]


def test_loadtest_overload_rejections_are_counted_without_retries(server, client, redis_proxy):
    def count_rejected():
        return server.log.count("SubmitFeedback: OVERLOADED")

    flags = ("--workload", "rounds", "--users", 120, "--duration", 600, "--timeout", 60)
    with start_loadtest("--target", server.address, *flags) as process:
        before, rounds = count_rejected(), server.log.count("SubmitFeedback: OK")
        wait_until(lambda: server.log.count("SubmitFeedback: OK") > rounds)
        with redis_proxy.hold_requests(b":session:"):
            wait_until(lambda: count_rejected() > before + 20)
        process.send_signal(signal.SIGINT)
        _, report = wait_for_report(process)
    assert report["rpcs"]["SubmitFeedback"]["errors"] == {"OVERLOADED": count_rejected() - before}
    assert client.list_sessions() == []


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_loadtest_interrupted_reports_and_deletes_only_own_sessions(server, client, stop_signal):
    other_session, before = client.create_session([[1.0]]), server.log.count("SubmitFeedback: OK")
    with start_loadtest("--target", server.address, "--duration", 600, "--rounds", 15) as process:
        wait_until(lambda: server.log.count("SubmitFeedback: OK") > before)
        os.killpg(process.pid, stop_signal)
        exit_code, report = wait_for_report(process)
    assert (exit_code, report["interrupted"], report["sessions_left"]) == (130, True, 0)
    assert report["rpcs"]["SubmitFeedback"]["ok"] > 0
    assert [session.id for session in client.list_sessions()] == [other_session.id]
    other_session.delete()


def test_loadtest_killed_generators_delete_sessions_and_exit(server, client):
    with start_loadtest("--target", server.address, "--workload", "rounds", "--duration", 600) as process:
        wait_until(lambda: len(client.list_sessions()) == 4)
        assert len(psutil.Process(process.pid).children()) == 2
        process.kill()
        assert process.communicate(timeout=60) == (b"", b"")  # the generators held these pipes open
    assert client.list_sessions() == []


def test_loadtest_server_killed_reports_errors_in_bounded_time(tmp_path):
    flags = ("--workload", "rounds", "--duration", 6, "--timeout", 6, "--max-errors", 0)
    with (
        Server(tmp_path, "--log-level", "debug") as killed_server,
        start_loadtest("--target", killed_server.address, *flags) as process,
    ):
        wait_until(lambda: "SubmitFeedback: OK" in killed_server.log)
        killed_server.kill()
        exit_code, report = wait_for_report(process)
    assert (exit_code, report["sessions_left"]) == (3, 4)
    assert report["rpcs"]["SubmitFeedback"]["errors"]["UNREACHABLE"] > 0


def test_loadtest_on_terminal_shows_progress(server):
    master_fd, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with start_loadtest(
        "--target", server.address, "--workload", "health", "--duration", 1, stderr=terminal
    ) as process:
        os.close(terminal)
        output = b""
        with suppress(OSError), os.fdopen(master_fd, "rb", 0) as reader:
            while chunk := reader.read(4096):
                output += chunk
        assert wait_for_report(process)[0] == 0
    assert b"/1 s, " in output and b" ok, 0 failed" in output


def test_loadtest_api_key_from_environment_works_over_mutual_tls(tmp_path, monkeypatch, capsys):
    ca_path, cert, key = create_certificates(tmp_path)
    tls = ["--tls-cert", str(cert), "--tls-key", str(key)]
    with Server(
        tmp_path, *tls, "--tls-client-ca", ca_path, env={"RELFEED_API_KEYS": API_KEY}
    ) as secured_server:
        flags = ["--target", secured_server.address, *tls, "--tls-ca", str(ca_path), "--duration", "1"]
        assert main(["loadtest", *flags]) == 1
        assert "API key" in capsys.readouterr().err
        monkeypatch.setenv("RELFEED_API_KEY", API_KEY)
        for workload in ("rounds", "health"):
            exit_code, report = run_loadtest(*flags, "--workload", workload)
            assert exit_code == 0 and API_KEY not in json.dumps(report)
        with relfeed.Client(
            secured_server.address, api_key=API_KEY, tls=relfeed.Tls(ca_path, cert, key)
        ) as client:
            assert client.list_sessions() == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--method nonesuch", "nonesuch"),
        ("--dimensions 9000", "8,192"),
        ("--rate 5 --think 1", "choose one"),
        ("--items 100000000", "--items"),
        ("--workers 2", "--workers"),
        ("--tls-ca missing.pem", "missing.pem"),
        ("--no-tls --tls-ca ca.pem", "--no-tls"),
    ],
)
def test_loadtest_invalid_options_fail_before_load(server, capsys, flags, cause):
    assert main(["loadtest", "--target", server.address, *flags.split()]) == 1
    printed = capsys.readouterr()
    assert cause in printed.err and not printed.out


@pytest.mark.parametrize(
    "flags",
    [
        "--users 0",
        "--duration 2d",
        "--duration inf",
        "--rate nan",
        "--rate -1",
        "--plot load.txt",
        "--json missing/load.json",
    ],
)
def test_loadtest_out_of_range_value_names_its_flag(capsys, flags):
    with pytest.raises(SystemExit):
        main(["loadtest", *flags.split()])
    assert f"argument {flags.split()[0]}" in capsys.readouterr().err
