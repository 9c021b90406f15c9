"""Two replicas on one store, with a proxy on every connection, and the faults to inject into each setup."""

import time
from contextlib import ExitStack, contextmanager

from tests.faults.deployment import is_listening, list_worker_processes
from tests.faults.disk import SmallDisk
from tests.faults.proxy import Proxy
from tests.faults.replication import ReplicatedCluster, SentinelGroup, is_primary
from tests.servers import Redis, RedisCluster, Server, wait_until

_REPLY_LOSS_RATE = 0.004
_FAULT_SECONDS = 1.0
_DISK_BYTES = 256 << 20


class Scenario(ExitStack):
    """A subclass starts the store, and lists its faults. Each fault returns when it has been repaired."""

    def __init__(self, directory, rng, *flags):
        super().__init__()
        self._directory, self._rng, self._flags = directory, rng, flags
        self._replica_command_prefix = []
        self.lossy_proxies, self.redis_nodes, self.replicas = [], [], []

    def start_servers(self):
        flags = (*self._start_store(), *self._flags)
        for name, worker_count in (("first", 2), ("second", 1)):
            replica = Server(self._directory / name, "--workers", worker_count, *flags)
            replica.command_prefix = self._replica_command_prefix
            self.replicas.append(self.enter_context(replica))
        self.addresses = [self._start_proxy(replica.port).address for replica in self.replicas]

    def set_reply_loss(self, is_enabled):
        for proxy in self.lossy_proxies:
            proxy.loss_rate = _REPLY_LOSS_RATE * is_enabled

    def kill_worker(self):
        replica = self._rng.choice(self.replicas)
        workers = wait_until(lambda: [one for one in list_worker_processes(replica) if is_listening(one)])
        self._rng.choice(workers).kill()

    def kill_replica(self):
        replica = self._rng.choice(self.replicas)
        replica.kill()
        self.set_reply_loss(False)  # a server that can't check its Redis doesn't start
        replica.start()

    def pause_replica(self):
        with self._rng.choice(self.replicas).keep_paused():
            time.sleep(_FAULT_SECONDS)

    def kill_redis(self):
        with _kill_process(self._rng.choice(self.redis_nodes)):
            pass

    def restart_everything(self):
        """Afterwards, only what reached the store's files remains."""
        self.set_reply_loss(False)
        for process in self.replicas + self.redis_nodes:
            process.kill()
        for node in self.redis_nodes:
            node.start()
        self._wait_for_store()
        self.replicas[-1].start()

    def _wait_for_store(self):
        pass

    def _start_proxy(self, port):
        self.lossy_proxies.append(self.enter_context(Proxy(port, self._rng.random())))
        return self.lossy_proxies[-1]


class SqliteScenario(Scenario):
    def list_faults(self):
        return [self.kill_worker, self.kill_replica, self.pause_replica, self.fill_disk]

    def fill_disk(self):
        with self._disk.keep_full():
            for _ in range(30):  # also take the space that the store frees
                time.sleep(_FAULT_SECONDS / 10)
                self._disk.consume_free_space()

    def _start_store(self):
        self._disk = self.enter_context(SmallDisk(self._directory / "disk", _DISK_BYTES))
        self._replica_command_prefix = self._disk.enter_command
        return "--data-dir", self._disk.mount_path


class RedisScenario(Scenario):
    def list_faults(self):
        process_faults = [self.kill_worker, self.kill_replica, self.kill_redis]
        return [*process_faults, self.partition_redis, self.fill_memory, self.fill_disk]

    def partition_redis(self):
        """For longer than the socket timeout, so that writes arrive after their callers have given up."""
        self._redis_proxy.block_hosts(["127.0.0.1"])
        time.sleep(3 * _FAULT_SECONDS)
        self._redis_proxy.block_hosts([])

    def fill_memory(self):
        self.redis_nodes[0].client.config_set("maxmemory", 1)
        time.sleep(_FAULT_SECONDS)
        self.redis_nodes[0].client.config_set("maxmemory", 0)

    def fill_disk(self):
        """With appendfsync always, Redis exits when it cannot write."""
        (node,) = self.redis_nodes
        with self._disk.keep_full():
            wait_until(lambda: self._disk.consume_free_space() or node.process.poll() is not None)
        node.start()

    def _start_store(self):
        self._disk = self.enter_context(SmallDisk(self._directory / "disk", _DISK_BYTES))
        node = Redis(self._directory / "redis", "--dir", self._disk.mount_path)
        node.command_prefix = self._disk.enter_command
        self.redis_nodes = [self.enter_context(node)]
        self._redis_proxy = self._start_proxy(node.port)
        return "--redis-url", f"redis://{self._redis_proxy.address}?socket_timeout={2 * _FAULT_SECONDS}"


class ClusterScenario(Scenario):
    """A Cluster without replicas."""

    def list_faults(self):
        return [self.kill_worker, self.kill_replica, self.kill_redis]

    def _start_store(self):
        cluster = RedisCluster(self._directory / "cluster")
        self.redis_nodes = cluster.nodes
        for node in cluster.nodes:
            proxy = self._start_proxy(node.port)
            node.command += ["--cluster-announce-port", str(proxy.port)]
        self.enter_context(cluster)
        return "--redis-url", f"redis://{proxy.address}"


class _FailoverScenario(Scenario):
    """Each fault lasts until a replica has been promoted, and a little longer."""

    def list_faults(self):
        return [self.kill_primary, self.pause_primary, self.partition_primary]

    def kill_primary(self):
        self._force_failover(lambda primary, _: _kill_process(primary))

    def pause_primary(self):
        self._force_failover(lambda primary, _: primary.keep_paused())

    def partition_primary(self):
        """relfeed still reaches the primary. Half of the time, so do all its replicas but one."""
        is_alone = self._rng.random() < 0.5
        self._force_failover(
            lambda primary, replicas: self._group.isolate_nodes(primary, *([] if is_alone else replicas[1:]))
        )

    def _force_failover(self, inject_fault):
        self._wait_for_store()
        primary = self._rng.choice(self._group.get_primaries())
        replicas = self._group.get_replicas(primary)
        with inject_fault(primary, replicas):
            wait_until(lambda: any(map(is_primary, replicas)), 120)
            time.sleep(_FAULT_SECONDS)
        self._wait_for_store()

    def _wait_for_store(self):
        self._group.wait_until_stable()

    def _start_store(self):
        self._group = self.enter_context(self.group_type(self._directory / "redis"))
        self.redis_nodes = self._group.nodes
        return "--redis-url", self._group.url


class SentinelFailoverScenario(_FailoverScenario):
    group_type = SentinelGroup


class ClusterFailoverScenario(_FailoverScenario):
    group_type = ReplicatedCluster


SCENARIOS = {
    "sqlite": SqliteScenario,
    "redis": RedisScenario,
    "cluster": ClusterScenario,
    "sentinel-failover": SentinelFailoverScenario,
    "cluster-failover": ClusterFailoverScenario,
}


@contextmanager
def _kill_process(process):
    process.kill()
    yield
    process.start()
