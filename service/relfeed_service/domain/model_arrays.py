"""The costly arrays of a model, such as its Laplacian, on their way from and to the shared cache."""

from collections.abc import Callable
from typing import NamedTuple

from relfeed_service.methods.arrays import NamedArrays


class CachedArrays(NamedTuple):
    fingerprint: str  # of the inputs
    arrays: NamedArrays


class ModelArrays:
    """The service loads `stored` before a fit and saves `built` after it, so that a fit does no I/O."""

    def __init__(
        self, pool_fingerprint: str, stored: dict[str, CachedArrays], stored_sizes: dict[str, int]
    ) -> None:
        self._pool_fingerprint, self._stored = pool_fingerprint, stored
        self.built: dict[str, CachedArrays] = {}
        self.stored_sizes = stored_sizes  # in bytes, by name

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for entry in self._stored.values() for array in entry.arrays.values())

    def get_or_build(self, name: str, fingerprint: str, build: Callable[[], NamedArrays]) -> NamedArrays:
        fingerprint = f"{self._pool_fingerprint}/{fingerprint}"
        if (entry := self._stored.pop(name, None)) and entry.fingerprint == fingerprint:
            return entry.arrays
        arrays = build()
        self.built[name] = CachedArrays(fingerprint, dict(arrays))
        return arrays
