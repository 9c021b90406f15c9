"""Redis with failover, behind Sentinel or as a Cluster, on a loopback network that can be partitioned.

Every node announces the port of its proxy, and connects from a loopback address of its own. So a proxy can
block a node's peers, while relfeed, which connects from 127.0.0.1, still reaches every node.
"""

from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

from tests.faults.proxy import Proxy
from tests.servers import Process, Redis, find_executable, find_free_port, wait_until

_FAILURE_TIMEOUT_MS = 3000  # a slow fsync or a stalled proxy thread must not start a failover
_SENTINEL_HOST = "127.0.0.2"


class _ReplicatedRedis(ExitStack):
    def __init__(self, directory, node_count, password=None):
        super().__init__()
        self._directory, self._node_count, self._password = Path(directory), node_count, password
        self.nodes = []

    def __enter__(self):
        try:
            for index in range(self._node_count):
                self.nodes.append(self.enter_context(self._create_node(index)))
            self._connect_nodes()
            self.wait_until_stable()
        except BaseException:
            self.close()
            raise
        return self

    def get_primaries(self):
        return [node for node in self.nodes if is_primary(node)]

    def get_replicas(self, primary):
        return [n for n in self.nodes if _get_replication_info(n).get("master_port") == primary.proxy.port]

    def wait_until_stable(self):
        """Wait until every replica is synchronized, and known to those that would promote it."""
        wait_until(self._is_stable, 180)

    @contextmanager
    def isolate_nodes(self, *minority):
        """Partition `minority` from the other nodes and the sentinels."""
        minority_hosts = {node.host for node in minority}
        majority_hosts = ({node.host for node in self.nodes} | {_SENTINEL_HOST}) - minority_hosts
        for node in self.nodes:
            for proxy in node.proxies:
                proxy.block_hosts(majority_hosts if node in minority else minority_hosts)
        try:
            yield
        finally:
            for node in self.nodes:
                for proxy in node.proxies:
                    proxy.block_hosts([])

    def _create_node(self, index):
        node = Redis(self._directory / f"node-{index}", "--repl-diskless-sync-delay", 0)
        node.host, node.proxy = f"127.0.0.{10 + index}", self.enter_context(Proxy(node.port))
        node.proxies = [node.proxy]
        node.client = self.enter_context(redis.Redis.from_url(node.url, password=self._password))
        config_path = node.directory / "redis.conf"  # where Sentinel stores the node's role
        config_path.write_text(f"bind-source-addr {node.host}\nreplica-announce-port {node.proxy.port}\n")
        node.command.insert(1, config_path)
        if self._password:
            node.command += ["--requirepass", self._password, "--masterauth", self._password]
        return node

    def _has_synchronized_replicas(self, primary_count):
        primaries = self.get_primaries()
        replicas = [replica for primary in primaries for replica in self.get_replicas(primary)]
        return (len(primaries), len(replicas)) == (primary_count, len(self.nodes) - primary_count) and all(
            _get_replication_info(replica).get("master_link_status") == "up" for replica in replicas
        )


class SentinelGroup(_ReplicatedRedis):
    """One primary, its replicas, and three sentinels."""

    def __init__(self, directory, replica_count=2, password=None, sentinel_password=None):
        super().__init__(directory, 1 + replica_count, password)
        self._sentinel_password = sentinel_password

    def _connect_nodes(self):
        primary, *replicas = self.nodes
        for replica in replicas:
            replica.client.replicaof("127.0.0.1", primary.proxy.port)
            replica.client.config_rewrite()
        wait_until(lambda: self._has_synchronized_replicas(1))
        self.sentinels = [
            self.enter_context(
                _Sentinel(
                    self._directory / f"sentinel-{index}", primary, self._password, self._sentinel_password
                )
            )
            for index in range(3)
        ]
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        query = f"?sentinel_password={self._sentinel_password}" if self._sentinel_password else ""
        self.url = f"redis+sentinel://{hosts}/main{query}"

    def _is_stable(self):
        primary_ports = [primary.proxy.port for primary in self.get_primaries()]
        return self._has_synchronized_replicas(1) and all(
            sentinel.is_ready(primary_ports, len(self.nodes) - 1) for sentinel in self.sentinels
        )


class ReplicatedCluster(_ReplicatedRedis):
    """Three shards, each with one replica."""

    def __init__(self, directory):
        super().__init__(directory, 6)

    def _create_node(self, index):
        node, bus_port = super()._create_node(index), find_free_port()
        node.proxies.append(self.enter_context(Proxy(bus_port)))
        options = {
            "enabled": "yes",
            "port": bus_port,
            "node-timeout": _FAILURE_TIMEOUT_MS,
            "replica-validity-factor": 0,
            "announce-ip": "127.0.0.1",
            "announce-port": node.proxy.port,
            "announce-bus-port": node.proxies[1].port,
        }
        node.command += [
            word for name, value in options.items() for word in (f"--cluster-{name}", str(value))
        ]
        return node

    def _connect_nodes(self):
        primaries, replicas = self.nodes[:3], self.nodes[3:]
        for index, node in enumerate(primaries):
            _run_command(node, "CLUSTER", "ADDSLOTSRANGE", 16384 * index // 3, 16384 * (index + 1) // 3 - 1)
            _run_command(node, "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(self.nodes):
            for peer in self.nodes[:index]:
                _run_command(node, "CLUSTER", "MEET", "127.0.0.1", *(proxy.port for proxy in peer.proxies))
        for primary, replica in zip(primaries, replicas, strict=True):
            node_id = _run_command(primary, "CLUSTER", "MYID")
            wait_until(lambda r=replica, node_id=node_id: node_id in _run_command(r, "CLUSTER", "NODES"))
            _run_command(replica, "CLUSTER", "REPLICATE", node_id)
        self.url = "redis://" + ",".join(node.proxy.address for node in primaries)

    def _is_stable(self):
        with suppress(redis.RedisError):
            views = [_run_command(node, "CLUSTER", "NODES") for node in self.nodes]
            return (
                self._has_synchronized_replicas(3)
                and all(view.count(b"slave") == 3 and b"fail" not in view for view in views)
                and all(b"cluster_state:ok" in _run_command(node, "CLUSTER", "INFO") for node in self.nodes)
            )


class _Sentinel(Process):
    def __init__(self, directory, primary, redis_password, password):
        super().__init__(directory)
        self.port = find_free_port()
        self.client = redis.Redis("127.0.0.1", self.port, password=password, protocol=2)
        lines = [
            f"bind 127.0.0.1\nport {self.port}\nbind-source-addr {_SENTINEL_HOST}",
            "sentinel announce-ip 127.0.0.1",
            f"sentinel monitor main 127.0.0.1 {primary.proxy.port} 2",
            f"sentinel down-after-milliseconds main {_FAILURE_TIMEOUT_MS}",
            "sentinel failover-timeout main 3000",
            f'sentinel auth-pass main "{redis_password}"' if redis_password else "",
            f"requirepass {password}" if password else "",
        ]
        (self.directory / "sentinel.conf").write_text("\n".join(lines) + "\n")

    def start(self):
        self.spawn_process([find_executable("redis-server"), "sentinel.conf", "--sentinel"])
        wait_until(lambda: "+monitor" in self.log)
        periods = ("info-period", 500, "publish-period", 500, "ping-period", 300, "tilt-period", 2000)
        self.client.execute_command("SENTINEL", "DEBUG", *periods)  # shortens each test's failover

    def kill(self):
        self.client.close()
        super().kill()

    def count_down_replicas(self):
        return sum(replica["is_sdown"] for replica in self.client.sentinel_slaves("main"))

    def is_ready(self, primary_ports, replica_count):
        state, replicas = self.client.sentinel_master("main", True), self.client.sentinel_slaves("main")
        return (
            [state["port"]] == primary_ports
            and (state["flags"], state["num-other-sentinels"]) == ("master", 2)
            and [(one["flags"], one["master-link-status"]) for one in replicas]
            == [("slave", "ok")] * replica_count
        )


def is_primary(node):
    return _get_replication_info(node).get("role") == "master"


def _get_replication_info(node):
    try:
        return node.client.info("replication")
    except redis.RedisError:
        return {}


def _run_command(node, *words):
    return node.client.execute_command(*words)
