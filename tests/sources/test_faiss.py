import faiss
import numpy as np
import pytest

import relfeed
from relfeed.sources import FaissSource
from tests.sources.corpus import QUERIES, VECTORS, create_faiss_index, search_exactly

LABELS = 2**40 - 3 * np.arange(len(VECTORS))


@pytest.mark.parametrize(
    "factory",
    [
        "IDMap,Flat",
        "IDMap2,Flat",
        "IDMap,HNSW16",
        "IDMap,IVF8,Flat",
        "IDMap,SQ8",
        "IDMap,IVF8,PQ8x4np,RFlat",
        "IVF8,Flat",
        "IVF8,SQ8",
        "IVF8_HNSW8,Flat",
        "PCA16,IVF8,Flat",
    ],
)
def test_source_with_custom_labels_returns_them_and_keeps_index_unchanged(factory):
    index = faiss.deserialize_index(faiss.serialize_index(create_faiss_index(factory, labels=LABELS)))
    before = faiss.serialize_index(index)
    source = FaissSource(index)
    assert source.nearest(VECTORS[7:8], 10)[0][0] == LABELS[7]
    sparse_labels = LABELS[::100].tolist()  # they lie in lists that nprobe=1 would miss
    for filter in (sparse_labels, faiss.IDSelectorBatch(np.array(sparse_labels))):
        assert set(source.nearest(QUERIES, 50, filter)[0]) == set(sparse_labels)
    fetched = source.fetch([*sparse_labels, 1, "text", 2**70])
    assert len(fetched) == len(sparse_labels)
    np.testing.assert_allclose([fetched[item] for item in sparse_labels], VECTORS[::100], atol=0.05)
    assert source.fetch([1]) == {}
    assert np.array_equal(faiss.serialize_index(index), before)


@pytest.mark.parametrize("factory", ["IVF8,PQ8x4np", "IVF8,PQ8x4fs", "PQ8x4np", "IVF8,RaBitQ"])
@pytest.mark.parametrize("metric", ["euclidean", "dot"])
def test_fetch_from_compressed_index_returns_approximations_or_originals(factory, metric):
    index = create_faiss_index(factory, metric)
    [hits] = FaissSource(index).nearest(QUERIES[:1], 300)
    approximations = FaissSource(index).fetch(hits)
    assert len(approximations) == 300
    if "IVF" in factory:
        index.make_direct_map()
    np.testing.assert_allclose([approximations[i] for i in hits], index.reconstruct_batch(hits), atol=1e-5)
    originals = FaissSource(index, vectors=VECTORS).fetch([*hits, -1, 5000])
    assert np.array_equal(list(originals.values()), VECTORS[hits])


def test_nearest_with_filter_keeps_index_nprobe():
    index = create_faiss_index("IVF24,Flat")
    index.nprobe = 24
    even = np.arange(len(VECTORS)) % 2 == 0
    hit_lists = FaissSource(index).nearest(QUERIES, 15, np.flatnonzero(even))
    assert hit_lists == [search_exactly(query, 15, "euclidean", even) for query in QUERIES]


@pytest.mark.parametrize("factory", ["IDMap,Flat", "IVF8,Flat"])
def test_fetch_after_index_change_returns_current_vectors(factory):
    index = create_faiss_index(factory, labels=LABELS)
    source = FaissSource(index)
    source.fetch([int(LABELS[0])])
    index.remove_ids(LABELS[:1])
    index.add_with_ids(VECTORS[:1] + 1, np.array([7]))
    fetched = source.fetch([int(LABELS[0]), 7])
    assert list(fetched) == [7]
    assert np.array_equal(fetched[7], VECTORS[0] + 1)
    index.reset()
    assert (source.nearest(QUERIES, 5), source.fetch([7])) == ([[], [], []], {})


def test_source_with_unsupported_configuration_raises():
    with pytest.raises(relfeed.InvalidArgument, match="IndexBinaryFlat"):
        FaissSource(faiss.IndexBinaryFlat(16))
    with pytest.raises(relfeed.InvalidArgument, match="metric="):
        FaissSource(faiss.IndexFlat(16, faiss.METRIC_L1))
    with pytest.raises(relfeed.InvalidArgument, match="3 vectors"):
        FaissSource(create_faiss_index("Flat"), vectors=QUERIES)
    with pytest.raises(relfeed.InvalidArgument, match="bool"):
        FaissSource(create_faiss_index("Flat")).nearest(QUERIES, 5, np.ones(len(VECTORS), bool))


def reload_index(index):
    return faiss.deserialize_index(faiss.serialize_index(index))


@pytest.mark.parametrize(
    "factory",
    ["IVF8,PQ8x4fs", "IVF8,PQ8x4fsr", "IVF8,RQ4x4fs_Nrq2x4", "IDMap2,IVF8,PQ8x4fs", "RR16,IVF8,PQ8x4fs"],
)
@pytest.mark.parametrize("has_direct_map", [False, True])
def test_fetch_from_loaded_fast_scan_index_matches_original(factory, has_direct_map):
    index = create_faiss_index(factory, labels=np.arange(len(VECTORS)) if "IDMap" in factory else None)
    faiss.extract_index_ivf(index).make_direct_map(has_direct_map)
    loaded, labels = reload_index(index), list(range(0, 1200, 50))
    np.testing.assert_equal(FaissSource(loaded).fetch(labels), FaissSource(index).fetch(labels))
    assert np.array_equal(faiss.serialize_index(loaded), faiss.serialize_index(index))


@pytest.mark.parametrize("factory", ["PCAW16,Flat", "PCAWR16,IVF8,Flat"])
def test_fetch_from_whitened_index_returns_original_vectors(factory):
    index = create_faiss_index(factory)
    for source in (FaissSource(index), FaissSource(reload_index(index))):
        vectors = source.fetch(list(range(20)))
        np.testing.assert_allclose([vectors[label] for label in range(20)], VECTORS[:20], atol=1e-3)


@pytest.mark.parametrize(
    "factory",
    ["PQ8x4np", "NSG16", "LSH", "RQ4x4", "IDMap,PQ8x4np", "PCA16,IDMap,IVF8,Flat", "PCA16,IDMap,HNSW16"],
)
def test_nearest_with_filter_on_any_index_returns_matching_hits(factory):
    labels = LABELS if "IDMap" in factory else np.arange(len(VECTORS))
    source = FaissSource(create_faiss_index(factory, labels=labels if "IDMap" in factory else None))
    allowed = set(labels[::40].tolist())
    for hits, all_hits in zip(
        source.nearest(QUERIES, 20, allowed), source.nearest(QUERIES, 1200), strict=True
    ):
        expected_scores = [
            score for hit, score in zip(all_hits, all_hits.scores, strict=True) if hit in allowed
        ]
        assert allowed.issuperset(hits)
        assert hits.scores == pytest.approx(expected_scores[:20], rel=1e-4)
    assert source.nearest(QUERIES[:1], 20, []) == [[]]


def test_fetch_from_irreversible_index_names_vectors_argument():
    with pytest.raises(relfeed.InvalidArgument, match="pass the originals as vectors="):
        FaissSource(create_faiss_index("ITQ16,Flat")).fetch([1])
