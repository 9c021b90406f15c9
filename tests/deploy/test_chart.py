"""Renders the chart with Helm, validates the manifests, and starts a server with the pod's settings."""

import json
import secrets
import socket
import subprocess
from urllib.request import Request, urlopen

import kubernetes_validate
import pytest
import yaml

import relfeed
from tests.servers import ROOT, Redis, Server, find_executable

CHART = ROOT / "deploy/helm/relfeed"
MINIMAL_VALUES = {
    "image": {"repository": "relfeed"},
    "redis": {"url": "redis://redis:6379"},
    "access": {"apiKeysSecret": "keys"},
}
FULL_VALUES = {
    "image": {"repository": "relfeed", "tag": "1", "pullSecrets": ["pull"]},
    "redis": {"url": "rediss://user@redis", "passwordSecret": "password", "caSecret": "authority"},
    "access": {"apiKeysSecret": "keys", "tlsSecret": "tls", "clientCaSecret": "clients"},
    "settings": {"max-items": 2_000_000, "idle_timeout": "7d", "disposable-sessions": True},
    "http": {"enabled": True},
    "autoscaling": {"enabled": False},
    "maxUnavailable": "25%",
    "podAnnotations": {"note": 'a: "b"\nc'},
    "nodeSelector": {"pool": "search"},
    "tolerations": [{"key": "search", "operator": "Exists"}],
}
URL_SECRET_VALUES = MINIMAL_VALUES | {"redis": {"urlSecret": "redis-url"}}


def run_helm(*arguments, values):
    command = [find_executable("helm"), *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render_chart(values):
    result = run_helm("template", "relfeed", values=values)
    assert result.returncode == 0, result.stderr
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(result.stdout)}


def get_pod_spec(manifests):
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    return pod, container, {variable["name"]: variable.get("value") for variable in container["env"]}


def list_loopback_hosts():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return ["127.0.0.1"]
    return ["127.0.0.1", "[::1]"]


@pytest.mark.parametrize("values", [MINIMAL_VALUES, FULL_VALUES, URL_SECRET_VALUES])
def test_chart_passes_lint_and_kubernetes_schemas(values):
    lint = run_helm("lint", "--strict", values=values)
    assert lint.returncode == 0, lint.stdout
    for manifest in render_chart(values).values():
        kubernetes_validate.validate(manifest, "1.35", strict=True)


def test_chart_selectors_and_ports_are_consistent():
    manifests = render_chart(MINIMAL_VALUES)
    deployment, service = manifests["Deployment"], manifests["Service"]["spec"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    pod, container, env = get_pod_spec(manifests)
    ports = {port["name"]: str(port["containerPort"]) for port in container["ports"]}
    assert service["clusterIP"] == "None"
    assert (
        service["selector"] == manifests["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    )
    assert ports[service["ports"][0]["targetPort"]] == env["RELFEED_PORT"]
    assert ports[container["livenessProbe"]["httpGet"]["port"]] == env["RELFEED_ADMIN_PORT"]
    assert (
        manifests["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"]
        == deployment["metadata"]["name"]
    )
    assert "replicas" not in deployment["spec"]  # or each upgrade would undo the autoscaler
    assert pod["terminationGracePeriodSeconds"] > int(env["RELFEED_DRAIN_DELAY"]) + int(
        env["RELFEED_DRAIN_TIMEOUT"]
    )
    assert pod["enableServiceLinks"] is False


def test_chart_secrets_are_mounted_files():
    pod, container, env = get_pod_spec(render_chart(FULL_VALUES))
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    secret_names = {mounts[v["name"]]: v["secret"]["secretName"] for v in pod["volumes"] if "secret" in v}
    files = {name: path.rpartition("/")[0] for name, path in env.items() if path.startswith("/secrets")}
    assert {name: secret_names[directory] for name, directory in files.items()} == {
        "RELFEED_API_KEYS_FILE": "keys",
        "RELFEED_REDIS_PASSWORD_FILE": "password",
        "RELFEED_TLS_CERT": "tls",
        "RELFEED_TLS_KEY": "tls",
        "RELFEED_TLS_CLIENT_CA": "clients",
    }
    assert (env["RELFEED_MAX_ITEMS"], env["RELFEED_IDLE_TIMEOUT"]) == ("2000000", "7d")


def test_chart_url_secret_is_referenced_by_name():
    _, container, _ = get_pod_spec(render_chart(URL_SECRET_VALUES))
    [variable] = [variable for variable in container["env"] if variable["name"] == "RELFEED_REDIS_URL"]
    assert variable["valueFrom"] == {"secretKeyRef": {"name": "redis-url", "key": "url"}}


@pytest.mark.parametrize(
    ("scratch_size", "expected"), [("20Gi", 15 << 30), ("1.6G", 12 * 10**8), ("400", 300)]
)
def test_chart_cache_directory_limit_is_below_volume_limit(scratch_size, expected):
    _, _, env = get_pod_spec(render_chart(MINIMAL_VALUES | {"scratchSize": scratch_size}))
    assert env["RELFEED_CACHE_DIR_SIZE"] == str(expected)


@pytest.mark.parametrize(("values", "expected_port"), [(MINIMAL_VALUES, None), (FULL_VALUES, 8080)])
def test_chart_http_port_is_exposed_only_if_enabled(values, expected_port):
    manifests = render_chart(values)
    _, container, env = get_pod_spec(manifests)
    service_ports = {port["targetPort"]: port["port"] for port in manifests["Service"]["spec"]["ports"]}
    container_ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert service_ports.get("http") == container_ports.get("http") == expected_port
    assert env.get("RELFEED_HTTP_PORT") == (expected_port and str(expected_port))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"access": {}}, "set access.apiKeysSecret"),
        ({"access": {"tlsSecret": "tls"}}, "set access.apiKeysSecret"),
        ({"access": {"allowAnonymous": "false"}}, "allowAnonymous"),
        ({"access": {"apiKeySecret": "keys"}}, "apiKeySecret"),
        ({"access": {"clientCaSecret": "clients"}}, "needs access.tlsSecret"),
        ({"redis": {}}, "exactly one of redis.url"),
        ({"redis": {"url": "redis://redis", "urlSecret": "url"}}, "exactly one of redis.url"),
        ({"redis": {"url": "redis+sentinel://redis/main?sentinel_password=hunter2"}}, "redis.urlSecret"),
        ({"redis": {"url": "rediss://redis?db=1&ssl_password=hunter2"}}, "redis.urlSecret"),
        ({"redis": {"url": "redis://redis?%70assword=hunter2"}}, "redis.urlSecret"),
        ({"redis": {"url": "redis://user:hunter2/@redis"}}, "redis.urlSecret"),
        ({"settings": {"otlp-endpoint": "https://user:hunter2@traces"}}, "settings.otlp-endpoint"),
        ({"settings": {"cache-dir-size": "1TiB"}}, "scratchSize"),
        ({"scratchSize": "20GB"}, "scratchSize"),
        ({"redis": {"url": "redis://:hunter2@redis"}}, "use redis.passwordSecret"),
        ({"settings": {"api_keys": "hunter2"}}, "settings.api_keys"),
        ({"image": {}}, "image.repository is required"),
        ({"replicas": 11}, "maxReplicas"),
    ],
)
def test_chart_unsafe_or_invalid_values_are_rejected(overrides, cause):
    result = run_helm("template", "relfeed", values=MINIMAL_VALUES | overrides)
    assert result.returncode
    assert cause in result.stderr
    assert "hunter2" not in result.stderr


def test_chart_pod_settings_start_authenticated_server_that_passes_probes(tmp_path):
    key, password = secrets.token_hex(16), secrets.token_hex(16)
    for file, text in (("secrets/api-keys/api-keys", f"team:{key}\n"), ("secrets/redis/password", password)):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text(text)
    with Redis(tmp_path / "redis", "--requirepass", password) as redis:
        values = {"redis": {"url": redis.url, "passwordSecret": "password"}, "http": {"enabled": True}}
        _, container, env = get_pod_spec(render_chart(MINIMAL_VALUES | values))
        env = {name: f"{tmp_path}{value}" if value.startswith("/") else value for name, value in env.items()}
        flags = "--admin-port", 0, "--http-port", 0, "--redis-url", env["RELFEED_REDIS_URL"]
        with Server(tmp_path / "server", *flags, env=env) as server:
            admin_port, http_port = (
                address.split(":")[-1] for address in (server.admin_address, server.http_address)
            )
            for host in list_loopback_hosts():
                for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                    with urlopen(
                        f"http://{host}:{admin_port}{container[probe]['httpGet']['path']}"
                    ) as response:
                        assert response.status == 200
            with relfeed.Client(server.address, api_key=key) as client:
                session = client.create_session([[1, 0], [0, 1]], query=[0, 1])
                assert session.rank().ids == [1, 0]
            headers = {"Authorization": f"Bearer {key}"}
            with urlopen(Request(f"http://127.0.0.1:{http_port}/v1/sessions", headers=headers)) as response:
                assert session.id in response.read().decode()
            with relfeed.Client(server.address) as anonymous_client, pytest.raises(relfeed.Unauthenticated):
                anonymous_client.list_sessions()
