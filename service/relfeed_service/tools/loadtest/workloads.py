"""The calls of a simulated user. A script is a generator that yields each call and receives its result."""

import itertools
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

import relfeed
from relfeed._grpc_transport import is_local_address
from relfeed.errors import convert_rpc_error
from relfeed_service.tools.loadtest.config import LoadTestConfig
from relfeed_service.tools.target import Target

type Script = Generator[tuple[str, Callable[[], Any]], Any]

_CLUSTER_COUNT = 10
_QUESTION_COUNT, _RANKING_LIMIT = 5, 20
_HEALTH_CHANNEL_COUNT = 8  # for each address, as in the SDK


class Workload:
    """Creates the scripts of one process, and tracks the sessions that they have open."""

    def __init__(self, config: LoadTestConfig, target: Target) -> None:
        self._config, self._target = config, target
        self._client = target.create_client(timeout=config.timeout, patience=0)  # retries would hide errors
        self._retrying_client = target.create_client(timeout=config.timeout, patience=config.timeout)
        self._clusters = itertools.cycle(range(_CLUSTER_COUNT))
        self.open_session_ids: set[str] = set()
        if config.workload == "health":
            addresses = [address.strip() for address in target.address.split(",")] * _HEALTH_CHANNEL_COUNT
            self._channels = itertools.cycle([_open_channel(address, target.tls) for address in addresses])
            return
        rng = np.random.default_rng(0)
        self._centroids = rng.standard_normal((_CLUSTER_COUNT, config.dimensions), np.float32)
        self._vectors = 3 * rng.standard_normal((config.item_count, config.dimensions), np.float32)
        for cluster, centroid in enumerate(self._centroids):
            self._vectors[cluster::_CLUSTER_COUNT] += centroid

    def create_script(self) -> Script:
        scripts = {
            "sessions": self._repeat_sessions,
            "rounds": self._repeat_rounds,
            "health": self._repeat_health_checks,
        }
        return scripts[self._config.workload]()

    def delete_with_retries(self, session_id: str) -> None:
        self._delete_session(self._retrying_client.session(session_id))

    def _repeat_sessions(self) -> Script:
        while True:
            cluster = next(self._clusters)
            session = yield "CreateSession", partial(self._create_session, cluster)
            question_ids = (
                yield "SelectInformative", partial(session.select_informative, _QUESTION_COUNT)
            ).ids
            for _ in range(self._config.round_count):
                question_ids = yield "SubmitFeedback", partial(_run_round, session, cluster, question_ids, [])
                if not question_ids:
                    break
            yield "Rank", partial(session.rank, _RANKING_LIMIT, include_labeled=True)
            yield "DeleteSession", partial(self._delete_session, session)

    def _repeat_rounds(self) -> Script:
        """Use one session, and withdraw its labels periodically so that the cost of a round is constant."""
        config, cluster = self._config, next(self._clusters)
        max_label_count = min(_QUESTION_COUNT * config.round_count, config.item_count - 2 * _QUESTION_COUNT)
        session = yield "CreateSession", partial(self._create_session, cluster)
        question_ids = (yield "SelectInformative", partial(session.select_informative, _QUESTION_COUNT)).ids
        labeled_ids: list[int] = []
        while True:
            withdrawn_ids = labeled_ids if len(labeled_ids) >= max_label_count else []
            labeled_ids = question_ids if withdrawn_ids else labeled_ids + question_ids
            question_ids = yield (
                "SubmitFeedback",
                partial(_run_round, session, cluster, question_ids, withdrawn_ids),
            )

    def _repeat_health_checks(self) -> Script:
        stub: Any = health_pb2_grpc.HealthStub(next(self._channels))
        request = health_pb2.HealthCheckRequest()

        def check_health() -> None:
            try:
                response = stub.Check(request, timeout=self._config.timeout)
            except grpc.RpcError as error:
                raise convert_rpc_error(error, self._target.address) from None
            if response.status != response.SERVING:
                raise relfeed.Unavailable("the server is not ready", "NOT_SERVING", 0.1)

        while True:
            yield "Check", check_health

    def _create_session(self, cluster: int) -> relfeed.Session:
        config = self._config
        session = self._client.create_session(
            self._vectors,
            query=self._centroids[cluster],
            method=config.method,
            idle_timeout=config.idle_timeout,
        )
        self.open_session_ids.add(session.id)
        return session

    def _delete_session(self, session: relfeed.Session) -> None:
        with suppress(relfeed.NotFound):  # an earlier attempt may have succeeded despite its error
            session.delete()
        self.open_session_ids.discard(session.id)


class SimulatedUser:
    """Executes a script. A failed call is repeated, and NotFound restarts the script."""

    next_rpc: str
    _next_call: Callable[[], Any]

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._restart_script()

    def send_next_call(self) -> relfeed.RelfeedError | None:
        """Return the call's error, or None if it succeeded."""
        try:
            self.next_rpc, self._next_call = self._script.send(self._next_call())
        except relfeed.RelfeedError as error:
            if isinstance(error, relfeed.NotFound):
                self._restart_script()
            return error
        return None

    def _restart_script(self) -> None:
        self._script = self._workload.create_script()
        self.next_rpc, self._next_call = next(self._script)


def _run_round(
    session: relfeed.Session, cluster: int, question_ids: list[int], withdrawn_ids: list[int]
) -> list[relfeed.Id]:
    """Answer `question_ids` by membership in `cluster`, and return the next questions."""
    relevant_ids = [item_id for item_id in question_ids if item_id % _CLUSTER_COUNT == cluster]
    irrelevant_ids = [item_id for item_id in question_ids if item_id % _CLUSTER_COUNT != cluster]
    step = session.step(
        relevant_ids, irrelevant_ids, withdrawn=withdrawn_ids, ask=_QUESTION_COUNT, top=_RANKING_LIMIT
    )
    return step.questions.ids


def _open_channel(address: str, tls: relfeed.Tls | bool | None) -> grpc.Channel:
    options: list[tuple[str, Any]] = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        ("grpc.enable_http_proxy", int(not is_local_address(address))),
    ]
    if not tls:
        return grpc.insecure_channel(address, options)
    tls_settings = relfeed.Tls() if tls is True else tls
    if tls_settings.server_name:
        options.append(("grpc.ssl_target_name_override", tls_settings.server_name))
    return grpc.secure_channel(address, tls_settings.load_credentials(), options)
