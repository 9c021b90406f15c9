"""A small corpus of topics, and the same corpus in each engine."""

import uuid

import faiss
import numpy as np
from qdrant_client import models

_rng = np.random.default_rng(0)
TOPICS = np.arange(1200) % 6
VECTORS = (1.5 * _rng.normal(size=(6, 16))[TOPICS] + _rng.normal(size=(1200, 16))).astype(np.float32)
QUERIES = VECTORS[:3] + _rng.normal(0, 0.3, (3, 16))
CATEGORIES = np.arange(1200) % 7  # the attribute that filters test
DISTANCES = {
    "cosine": models.Distance.COSINE,
    "euclidean": models.Distance.EUCLID,
    "dot": models.Distance.DOT,
}
_OPERATOR_CLASSES = {"cosine": "vector_cosine_ops", "euclidean": "vector_l2_ops", "dot": "vector_ip_ops"}


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def score_exactly(query, metric):
    return {
        "cosine": normalize_rows(VECTORS) @ query,
        "dot": VECTORS @ query,
        "euclidean": -np.linalg.norm(VECTORS - query, axis=1),
    }[metric]


def search_exactly(query, count, metric, allowed=None):
    scores = score_exactly(query, metric)
    return [row for row in np.argsort(-scores).tolist() if allowed is None or allowed[row]][:count]


def split_by_relevance(ids, topic=0):
    return [i for i in ids if TOPICS[i] == topic], [i for i in ids if TOPICS[i] != topic]


def create_faiss_index(factory, metric="euclidean", labels=None):
    vectors = normalize_rows(VECTORS) if metric == "cosine" else VECTORS
    index = faiss.index_factory(
        16, factory, faiss.METRIC_L2 if metric == "euclidean" else faiss.METRIC_INNER_PRODUCT
    )
    index.train(vectors)
    if labels is None:
        index.add(vectors)
    else:
        index.add_with_ids(vectors, labels)
    return index


def create_qdrant_points():
    payloads = [{"category": category} for category in CATEGORIES.tolist()]
    return models.Batch(ids=list(range(len(VECTORS))), vectors=VECTORS.tolist(), payloads=payloads)


def create_pgvector_table(connection, metric, index="hnsw"):
    table = f"items_{uuid.uuid4().hex}"
    connection.execute(f"CREATE TABLE {table} (id bigint PRIMARY KEY, category int, embedding vector(16))")
    with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for row, vector in enumerate(VECTORS.tolist()):
            copy.write_row((row, int(CATEGORIES[row]), str(vector)))
    if index:
        options = "WITH (lists = 20)" if index == "ivfflat" else ""
        connection.execute(
            f"CREATE INDEX ON {table} USING {index} (embedding {_OPERATOR_CLASSES[metric]}) {options}"
        )
    return table
