"""The server that a tool connects to. Imports are deferred because `--help` loads this module."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import relfeed


@dataclass(frozen=True, repr=False)
class Target:
    address: str
    api_key: str | None = None
    tls: relfeed.Tls | bool | None = None

    def create_client(self, **timeouts: Any) -> relfeed.Client:
        import relfeed

        return relfeed.Client(self.address, api_key=self.api_key, tls=self.tls, **timeouts)


@contextmanager
def start_private_server(workers: int | None = 1) -> Iterator[Target]:
    """Run a temporary server on loopback, with a random API key. `workers=None` starts one per core."""
    from relfeed_service.server.config import ServerSettings
    from relfeed_service.server.supervisor import Supervisor

    with tempfile.TemporaryDirectory(prefix="relfeed-") as data_directory:
        api_key = secrets.token_hex(24)
        settings = ServerSettings(
            port=0,
            workers=workers,
            data_dir=Path(data_directory),
            api_keys=api_key,
            log_level="WARNING",
            drain_timeout=1,
        )
        with Supervisor(settings) as server:
            yield Target(server.address, api_key)
