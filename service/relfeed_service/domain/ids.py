"""Item ids, and finding an item by its id."""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from relfeed_service.domain.errors import ErrorReason, ServiceError, format_ids
from relfeed_service.methods.arrays import IndexArray

type Id = str | int
type ChecksumArray = NDArray[np.uint32]


class IdIndex:
    """Distinct ids in row order. Generated ids stay a `range`, which takes no memory."""

    def __init__(self, ids: Sequence[Id]) -> None:
        self.ids = ids

    @cached_property
    def _rows_by_id(self) -> dict[Id, int]:
        return dict(zip(self.ids, range(len(self.ids)), strict=True))

    def find_rows(self, requested_ids: Sequence[Id]) -> IndexArray:
        """Return the row of each id, or -1."""
        if isinstance(ids := self.ids, range):
            rows = [i - ids.start if type(i) is int and i in ids else -1 for i in requested_ids]
        else:
            get_row = self._rows_by_id.get
            rows = [get_row(item_id, -1) for item_id in requested_ids]
        return np.array(rows, np.intp)

    def require_unique(self) -> None:
        if not isinstance(self.ids, range) and len(self._rows_by_id) < len(self.ids):
            duplicates = [item_id for item_id, count in Counter(self.ids).items() if count > 1]
            raise ServiceError(
                ErrorReason.REPEATED_ID, f"repeated ids {format_ids(duplicates)}: give each item its own id"
            )


def compute_id_checksums(ids: Sequence[Id]) -> ChecksumArray:
    """Return a CRC-32 of each id. The string "1" and the integer 1 have different checksums."""
    encoded_ids = (b"s" + i.encode() if isinstance(i, str) else b"%x" % i for i in ids)
    return np.fromiter(map(zlib.crc32, encoded_ids), np.uint32, len(ids))


def swap_id_type(item_id: Id) -> Id:
    """Return "3" for 3 and 3 for "3". Any other string is unchanged."""
    if isinstance(item_id, int):
        return str(item_id)
    return int(item_id) if len(item_id) < 100 and item_id.removeprefix("-").isdecimal() else item_id
