"""NumPy files, and the IDX files of MNIST. No pickle is ever loaded."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray
from scipy import sparse

from relfeed_service.tools.evaluate.datasets import EvaluationError
from relfeed_service.tools.evaluate.loaders.tables import open_binary, remove_compression_suffix

type Array = NDArray[Any]

FEATURE_ARRAY_NAMES = ("features", "vectors", "embeddings", "x", "data", "arr_0")
_LABEL_ARRAY_NAMES = ("labels", "label", "y", "target", "targets", "relevant", "arr_1")
_IDX_UINT8_MAGIC = b"\0\0\x08"


def is_array_file(path: Path) -> bool:
    return remove_compression_suffix(path).name.lower().endswith((".npy", "ubyte"))


def read_array_file(path: Path) -> Array:
    """Read a .npy file or an IDX file of unsigned bytes."""
    with open_binary(path) as file:
        if remove_compression_suffix(path).suffix.lower() == ".npy":
            return np.lib.format.read_array(file, allow_pickle=False)
        magic = file.read(4)
        if magic[:-1] != _IDX_UINT8_MAGIC:
            raise EvaluationError("the file is not in the IDX format for unsigned bytes")
        shape = np.frombuffer(file.read(4 * magic[-1]), ">u4")
        return np.frombuffer(file.read(), np.uint8).reshape(shape.tolist())


class NpzArchive(NpzFile):
    """An .npz file whose arrays are looked up by case-insensitive, alternative names."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, allow_pickle=False)  # type: ignore[arg-type]  # it opens a path too

    def find_name(self, *names: str) -> str | None:
        """Return the stored name of the first of `names` that exists."""
        stored_names = {name.lower(): name for name in self.files}
        return next((stored_names[name.lower()] for name in names if name.lower() in stored_names), None)

    def read_array(self, *names: str) -> Array:
        stored_name = self.find_name(*names)
        if stored_name is None:
            raise EvaluationError(f"no array is named {names[0]!r}; the arrays are {self.files}")
        try:
            return np.asarray(self[stored_name])
        except ValueError as error:
            raise EvaluationError(
                f"array {stored_name!r}: {error}. Save numbers, or text as astype(str)"
            ) from None

    def read_optional_array(self, *names: str) -> Array | None:
        return self.read_array(*names) if self.find_name(*names) else None

    def read_labels(self) -> Array:
        """Return the labels, replaced by the names in `classes` if they are indices into it."""
        labels, classes = self.read_array(*_LABEL_ARRAY_NAMES), self.read_optional_array("classes")
        if classes is None or labels.dtype.kind not in "iu" or len(np.unique(classes)) != classes.size:
            return labels
        return classes.ravel()[labels] if np.isin(labels, np.arange(classes.size)).all() else labels

    def read_term_counts(self) -> sparse.csr_array | None:
        """Return the CSR matrix in `term_counts`, `term_indices` and `term_indptr`, if the file has it."""
        if not self.find_name("term_counts"):
            return None
        counts, indices, indptr = map(self.read_array, ("term_counts", "term_indices", "term_indptr"))
        try:
            matrix = sparse.csr_array((counts.astype(np.float64), indices, indptr))
            matrix.check_format()
        except ValueError as error:
            raise EvaluationError(
                f"term_counts, term_indices and term_indptr are not a CSR matrix: {error}"
            ) from None
        if not (np.isfinite(matrix.data) & (matrix.data >= 1)).all():
            raise EvaluationError("term_counts must contain counts of at least 1, not weights")
        return matrix
