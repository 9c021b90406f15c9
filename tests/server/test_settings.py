"""The flags and environment variables of `relfeed serve`."""

import argparse
import os
import re
import subprocess
import sys

import pytest

from relfeed_service.cli import serve
from relfeed_service.server.config import OPTIONS, ServerSettings, parse_byte_size, parse_duration
from tests.server.helpers import get_startup_error
from tests.servers import RELFEED, ROOT

# Deployments depend on these names. Columns: flag, metavar, variable.
PUBLIC_OPTIONS = """
--host                 TEXT         RELFEED_HOST
--port                 PORT_NUMBER  RELFEED_PORT
--http-port            PORT_NUMBER  RELFEED_HTTP_PORT
--workers              COUNT        RELFEED_WORKERS
--data-dir             PATH         RELFEED_DATA_DIR
--redis-url            TEXT         RELFEED_REDIS_URL
None                   TEXT         RELFEED_REDIS_PASSWORD
--redis-password-file  PATH         RELFEED_REDIS_PASSWORD_FILE
--redis-assume-durable None         RELFEED_REDIS_ASSUME_DURABLE
--redis-min-replicas   COUNT        RELFEED_REDIS_MIN_REPLICAS
--disposable-sessions  None         RELFEED_DISPOSABLE_SESSIONS
--cache-size           SIZE         RELFEED_CACHE_SIZE
--cache-dir            PATH         RELFEED_CACHE_DIR
--cache-dir-size       SIZE         RELFEED_CACHE_DIR_SIZE
None                   TEXT         RELFEED_API_KEYS
--api-keys-file        PATH         RELFEED_API_KEYS_FILE
--allow-anonymous      None         RELFEED_ALLOW_ANONYMOUS
--tls-cert             PATH         RELFEED_TLS_CERT
--tls-key              PATH         RELFEED_TLS_KEY
--tls-client-ca        PATH         RELFEED_TLS_CLIENT_CA
--tenant-quota         SIZE         RELFEED_TENANT_QUOTA
--idle-timeout         SECONDS      RELFEED_IDLE_TIMEOUT
--max-dimensions       COUNT        RELFEED_MAX_DIMENSIONS
--max-items            COUNT        RELFEED_MAX_ITEMS
--max-bytes            SIZE         RELFEED_MAX_BYTES
--max-nonzeros         COUNT        RELFEED_MAX_NONZEROS
--max-labels           COUNT        RELFEED_MAX_LABELS
--max-questions        COUNT        RELFEED_MAX_QUESTIONS
--max-queries          COUNT        RELFEED_MAX_QUERIES
--max-id-bytes         COUNT        RELFEED_MAX_ID_BYTES
--max-log-bytes        SIZE         RELFEED_MAX_LOG_BYTES
--admin-port           PORT_NUMBER  RELFEED_ADMIN_PORT
--otlp-endpoint        URL          RELFEED_OTLP_ENDPOINT
--log-level            LEVEL        RELFEED_LOG_LEVEL
--stream-timeout       SECONDS      RELFEED_STREAM_TIMEOUT
--worker-timeout       SECONDS      RELFEED_WORKER_TIMEOUT
--drain-delay          SECONDS      RELFEED_DRAIN_DELAY
--drain-timeout        SECONDS      RELFEED_DRAIN_TIMEOUT
"""


def parse_flags(*flags):
    serve.add_arguments(parser := argparse.ArgumentParser())
    return serve.parse_settings(parser.parse_args(flags))


def test_options_match_the_public_names():
    actual = [
        [str(flag), str(value_type.metavar), variable] for flag, variable, value_type, _ in OPTIONS.values()
    ]
    assert sorted(actual) == sorted(map(str.split, PUBLIC_OPTIONS.strip().splitlines()))


@pytest.mark.parametrize("name", OPTIONS)
def test_option_is_documented_and_its_help_states_the_real_default(name):
    option = OPTIONS[name]
    assert f"`{option.flag or option.variable}`" in (ROOT / "docs/operations.md").read_text()
    if stated := re.search(r"\(default (\S+)\)", option.help_text):
        assert option.value_type.parse(stated[1]) == getattr(ServerSettings(), name)


def test_flag_takes_precedence_over_variable(monkeypatch):
    variables = {
        "MAX_ITEMS": "7",
        "MAX_LABELS": "8",
        "ALLOW_ANONYMOUS": "yes",
        "REDIS_URL": "unix://unused.sock",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"RELFEED_{name}", value)
    settings = parse_flags("--max-items", "9", "--data-dir", "data")
    assert (settings.limits.max_items, settings.limits.max_labels) == (9, 8)
    assert settings.allow_anonymous and settings.redis_url is None


def test_sizes_and_durations_accept_units():
    sizes = [parse_byte_size(text) for text in ("512", "2KiB", "2 kb", "1.5Gi")]
    assert sizes == [512, 2048, 2000, 3 << 29]
    assert [parse_duration(text) for text in ("0.5", "30s", "2m", "7D")] == [0.5, 30, 120, 604_800]


def test_help_imports_no_slow_dependency():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", RELFEED, "serve", "--help"], capture_output=True, text=True
    )
    assert "--cache-dir-size SIZE" in result.stdout
    assert not re.findall(r"\| +(?:numpy|grpc|scipy|aiohttp|redis)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--host", "0.0.0.0"], {}, "--allow-anonymous"),
        (["--workers", "0"], {}, "--workers is '0'"),
        ([], {"RELFEED_CACHE_SIZE": "lots"}, "RELFEED_CACHE_SIZE is 'lots'"),
        ([], {"RELFEED_API_KEYS": "shop:short"}, "16 or more characters"),
        (["--api-keys-file", "missing"], {}, "can't read missing"),
        (["--api-keys-file", os.devnull], {}, "is empty"),
        (["--tls-cert", os.devnull], {}, "both --tls-cert and --tls-key"),
        (["--tls-cert", os.devnull, "--tls-key", os.devnull], {}, "must be PEM"),
        (["--redis-url", "missing-scheme"], {}, "redis://HOST:PORT"),
        (["--redis-url", "unix://unused.sock", "--data-dir", "data"], {}, "choose one store"),
        (["--data-dir", f"{os.devnull}/data"], {}, "Choose another --data-dir"),
        (["--otlp-endpoint", "missing-scheme"], {}, "http://HOST:PORT for plaintext"),
    ],
)
def test_invalid_setting_is_named(tmp_path, flags, variables, cause):
    assert cause in get_startup_error(tmp_path, *flags, **variables)
