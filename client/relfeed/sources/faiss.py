"""A FAISS index as a source."""

from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relfeed._conversion import FloatArray, Id
from relfeed._validation import parse_ids, parse_metric
from relfeed._vectors import parse_dense_matrix
from relfeed.errors import InvalidArgument
from relfeed.sources.protocol import Hits, require_dimensions

faiss: Any = import_module("faiss")  # its type stubs lack much of its interface

type LabelArray = NDArray[np.int64]
type SearchResult = list[tuple[FloatArray, LabelArray]]
"""For each query, the distances and labels of its hits."""

_METRICS = {faiss.METRIC_L2: "euclidean", faiss.METRIC_INNER_PRODUCT: "dot"}
_NPROBE_FACTORS = (1, 4, 16, 1 << 30)
_SELECTIVITY_SAMPLE_SIZE = 256
_POSTFILTER_GROWTH_FACTOR = 4


class FaissSource:
    """Ids are the index's labels. A filter is a `faiss.IDSelector`, or the ids to keep.

    Pass `metric="cosine"` if the index holds normalized vectors. If it compresses them, pass the originals as
    `vectors`, with each at the row of its label.
    """

    def __init__(self, index: Any, *, metric: str | None = None, vectors: ArrayLike | None = None) -> None:
        if not isinstance(index, faiss.Index):
            raise InvalidArgument(f"index must be a faiss.Index of real vectors, not {type(index).__name__}")
        if metric is None and index.metric_type not in _METRICS:
            raise InvalidArgument(
                "the index's metric is neither L2 nor inner product: choose one with metric="
            )
        self._index, self._metric = index, parse_metric(metric or _METRICS[index.metric_type])
        self._vectors = None if vectors is None else parse_dense_matrix(vectors, "vectors")
        if self._vectors is not None and len(self._vectors) < index.ntotal:
            raise InvalidArgument(f"there are {len(self._vectors)} vectors for an index of {index.ntotal}")

    def metric(self) -> str:
        return self._metric

    def nearest(self, queries: FloatArray, count: int, filter: Any = None) -> list[Hits]:
        require_dimensions(queries, self._index.d)
        if not (count := min(count, self._index.ntotal)):
            return [Hits([], []) for _ in queries]
        queries = np.array(queries, np.float32, order="C")
        if self._metric == "cosine":
            faiss.normalize_L2(queries)
        result = _search_index(self._index, queries, count, _parse_selector(filter))
        return [Hits(labels.tolist(), self._convert_to_scores(distances)) for distances, labels in result]

    def fetch(self, ids: list[Id]) -> dict[Id, NDArray[Any]]:
        labels = np.array([label for label in ids if isinstance(label, int) and abs(label) < 2**63], np.int64)
        if self._vectors is not None:
            labels = labels[(labels >= 0) & (labels < len(self._vectors))]
            vectors = self._vectors[labels]
        else:
            try:
                labels, vectors = _reconstruct_vectors(self._index, labels)
            except RuntimeError as error:
                raise InvalidArgument(
                    f"this index can't reconstruct its vectors: pass the originals as vectors= ({error})"
                ) from None
        return dict(zip(labels.tolist(), vectors, strict=True))

    def _convert_to_scores(self, distances: FloatArray) -> list[float]:
        if self._index.metric_type == faiss.METRIC_L2:  # squared; a quantizer's estimate may be negative
            distances = np.sign(distances) * np.sqrt(np.abs(distances))
        sign = 1 if faiss.is_similarity_metric(self._index.metric_type) else -1
        return [sign * distance for distance in distances.tolist()]


def _parse_selector(filter: Any) -> Any:
    if filter is None or isinstance(filter, faiss.IDSelector):
        return filter
    ids = parse_ids(filter, "filter")
    if any(isinstance(item_id, str) for item_id in ids):
        raise InvalidArgument("filter: FAISS ids are integers")
    return faiss.IDSelectorBatch(np.array(ids, np.int64))


def _search_index(index: Any, queries: FloatArray, count: int, selector: Any) -> SearchResult:
    """Unwrap transforms and id maps here, since FAISS doesn't pass a selector through all their nestings."""
    index = faiss.downcast_index(index)
    if isinstance(index, faiss.IndexPreTransform):
        for step in range(index.chain.size()):
            queries = index.chain.at(step).apply(queries)
        return _search_index(index.index, queries, count, selector)
    if isinstance(index, faiss.IndexIDMap):
        row_selector = None if selector is None else faiss.IDSelectorTranslated(index.id_map, selector)
        result = _search_index(index.index, queries, count, row_selector)
        return [(distances, _get_id_map(index)[rows]) for distances, rows in result]
    if selector is not None:
        with suppress(RuntimeError):  # PQ, NSG, LSH and some others support no selector
            return _search_with_widening(index, queries, count, selector)
        return _search_with_postfilter(index, queries, count, selector)
    with suppress(RuntimeError):  # a few IVF indexes support no parameters at all
        return _search_with_widening(index, queries, count, None)
    return _drop_padding(*index.search(queries, count))


def _search_with_widening(index: Any, queries: FloatArray, count: int, selector: Any) -> SearchResult:
    """Probe more lists until there are `count` hits: the nearest lists may hold too few."""
    for nprobe_factor in _NPROBE_FACTORS:
        parameters, is_widest = _create_parameters(index, selector, count, nprobe_factor)
        distances, labels = index.search(queries, count, params=parameters)
        if is_widest or (labels >= 0).all():
            break
    return _drop_padding(distances, labels)


def _search_with_postfilter(index: Any, queries: FloatArray, count: int, selector: Any) -> SearchResult:
    """Search without `selector`, ever deeper, until `count` hits pass it."""
    depth = count
    while True:
        depth = min(_POSTFILTER_GROWTH_FACTOR * depth, index.ntotal)
        result = []
        for distances, labels in _search_index(index, queries, depth, None):
            passing = np.flatnonzero([selector.is_member(label) for label in labels.tolist()])[:count]
            result.append((distances[passing], labels[passing]))
        if depth == index.ntotal or all(len(labels) == count for _, labels in result):
            return result


def _drop_padding(distances: FloatArray, labels: LabelArray) -> SearchResult:
    return [(row[mask], hits[mask]) for row, hits, mask in zip(distances, labels, labels >= 0, strict=True)]


def _create_parameters(index: Any, selector: Any, count: int, nprobe_factor: int) -> tuple[Any, bool]:
    """Return search parameters, and whether a larger `nprobe_factor` would change nothing."""
    index = faiss.downcast_index(index)
    if isinstance(index, faiss.IndexPreTransform):
        return _create_parameters(index.index, selector, count, nprobe_factor)
    if isinstance(index, faiss.IndexRefine):
        base, is_widest = _create_parameters(index.base_index, selector, count, nprobe_factor)
        return faiss.IndexRefineSearchParameters(k_factor=index.k_factor, base_index_params=base), is_widest
    if isinstance(index, faiss.IndexIVF):
        nprobe = min(index.nprobe * nprobe_factor, index.nlist)
        return faiss.SearchParametersIVF(sel=selector, nprobe=nprobe), nprobe == index.nlist
    if isinstance(index, faiss.IndexHNSW):
        beam_width = max(index.hnsw.efSearch, 2 * count)
        if selector is not None:  # items that fail the filter occupy the beam too
            sample = np.random.default_rng(0).integers(index.ntotal, size=_SELECTIVITY_SAMPLE_SIZE).tolist()
            beam_width = beam_width * len(sample) // max(sum(map(selector.is_member, sample)), 1)
        return faiss.SearchParametersHNSW(sel=selector, efSearch=min(beam_width, index.ntotal)), True
    return None if selector is None else faiss.SearchParameters(sel=selector), True


def _get_id_map(index: Any) -> LabelArray:
    """Return a view that is valid until the index changes."""
    labels: LabelArray = faiss.rev_swig_ptr(index.id_map.data(), index.ntotal)
    return labels


def _reconstruct_vectors(index: Any, labels: LabelArray) -> tuple[LabelArray, FloatArray]:
    """Return those of `labels` that the index has, and their vectors."""
    index = faiss.downcast_index(index)
    if not (len(labels) and index.ntotal):
        return labels[:0], np.zeros((0, index.d), np.float32)
    if isinstance(index, faiss.IndexPreTransform):
        labels, vectors = _reconstruct_vectors(index.index, labels)
        for step in reversed(range(index.chain.size())):
            vectors = _invert_transform(faiss.downcast_VectorTransform(index.chain.at(step)), vectors)
        return labels, vectors
    if isinstance(index, faiss.IndexIDMap2) and isinstance(
        faiss.downcast_index(index.index), faiss.IndexFlatCodes | faiss.IndexHNSW
    ):
        with suppress(RuntimeError):  # its reverse map avoids the scan below, if it has all the labels
            return labels, index.reconstruct_batch(labels)
    if isinstance(index, faiss.IndexIDMap):
        rows, vectors = _reconstruct_vectors(index.index, np.flatnonzero(np.isin(_get_id_map(index), labels)))
        return _get_id_map(index)[rows], vectors
    if isinstance(index, faiss.IndexRefine):
        return _reconstruct_vectors(index.refine_index, labels)
    if isinstance(index, faiss.IndexReplicas):
        return _reconstruct_vectors(index.at(0), labels)
    if isinstance(index, faiss.IndexIVF):
        return _reconstruct_from_lists(index, labels)
    labels = labels[(labels >= 0) & (labels < index.ntotal)]
    return labels, index.reconstruct_batch(labels)


def _invert_transform(transform: Any, vectors: FloatArray) -> Any:
    """`read_index` marks a whitening PCA as orthonormal, so its `reverse_transform` is silently wrong."""
    if isinstance(transform, faiss.PCAMatrix) and transform.eigen_power:
        matrix = faiss.vector_to_array(transform.A).reshape(transform.d_out, transform.d_in).astype(float)
        centered = vectors - faiss.vector_to_array(transform.b)
        return (np.linalg.solve(matrix @ matrix.T, centered.T).T @ matrix).astype(np.float32)
    return transform.reverse_transform(vectors)


def _reconstruct_from_lists(index: Any, labels: LabelArray) -> tuple[LabelArray, FloatArray]:
    if isinstance(index, faiss.IndexIVFFastScan) and index.fine_quantizer is None:
        # `read_index` omits this pointer, which the constructor sets and reconstruction dereferences.
        index.fine_quantizer = getattr(index, "pq", None) or getattr(index, "aq", None)
    with suppress(RuntimeError):  # this requires a direct map that has all the labels
        return labels, index.reconstruct_batch(labels)
    # Scan the lists' labels, since creating a direct map would restrict the index's other operations.
    lists = index.invlists
    sizes = np.array([lists.list_size(number) for number in range(index.nlist)])
    starts = np.cumsum(sizes) - sizes
    stored_labels = np.concatenate(
        [faiss.rev_swig_ptr(lists.get_ids(n), int(sizes[n])) for n in np.flatnonzero(sizes).tolist()]
    )
    positions = np.flatnonzero(np.isin(stored_labels, labels))
    list_numbers = starts.searchsorted(positions, "right") - 1
    vectors = np.empty((len(positions), index.d), np.float32)
    for vector, number, offset in zip(vectors, list_numbers, positions - starts[list_numbers], strict=True):
        index.reconstruct_from_offset(int(number), int(offset), faiss.swig_ptr(vector))
    return stored_labels[positions], vectors
