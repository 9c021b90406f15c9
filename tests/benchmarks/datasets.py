"""Real embeddings for the benchmarks. Run this module to compute and cache them.

The items are 10,000 noun definitions of Princeton University's WordNet 3.0, from Debian's `wordnet-base`,
embedded by all-MiniLM-L6-v2 in 384 dimensions. A class is a hypernym subtree of 50 to 200 nouns.
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from platformdirs import user_cache_path
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.preprocessing import normalize

WORDNET_NOUNS_PATH = Path("/usr/share/wordnet/data.noun")
MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
CACHE_PATH = user_cache_path("relfeed") / "benchmarks/wordnet-minilm.npz"
ITEM_COUNT = 10_000
MIN_CLASS_SIZE, MAX_CLASS_SIZE = 50, 200


class Review(NamedTuple):
    embeddings: np.ndarray
    tfidf: sparse.csr_array
    is_relevant: np.ndarray


def load_embeddings(item_count, path=None):
    """Return `item_count` unit vectors in random order, and their classes.

    `path` names an .npz file with `features` and `labels`, to use in place of WordNet. Each item beyond the
    file's is a random blend of two real ones of its class and one of any class.
    """
    with np.load(path or ensure_cache()) as arrays:
        features, labels = normalize(arrays["features"].astype(np.float32)), arrays["labels"]
    rng = np.random.default_rng(0)
    rows = np.resize(rng.permutation(len(labels)), item_count)
    vectors, classes = features[rows], labels[rows]
    for start in range(len(labels), item_count, 10_000):
        block = vectors[start : start + 10_000]
        block += (
            rng.uniform(0.4, 1, (len(block), 1))
            * features[sample_rows(rng, labels, classes[start:][: len(block)])]
        )
        block += rng.uniform(0.4, 1, (len(block), 1)) * features[rng.integers(len(labels), size=len(block))]
        normalize(block, copy=False)
    return vectors, classes


def make_review(item_count):
    """Return documents as long as abstracts: 12 definitions each, of which 4 are of the document's topic."""
    with np.load(ensure_cache()) as arrays:
        features, labels, texts = arrays["features"], arrays["labels"], arrays["texts"]
    rng = np.random.default_rng(0)
    topics = rng.choice(labels, item_count)
    topic_rows = sample_rows(rng, labels, np.repeat(topics, 4)).reshape(-1, 4)
    rows = np.hstack([topic_rows, rng.integers(len(labels), size=(item_count, 8))])
    row_offsets = np.arange(0, rows.size + 1, 12)
    membership = sparse.csr_array(
        (np.ones(rows.size, np.float32), rows.ravel(), row_offsets), (item_count, len(labels))
    )
    term_counts = membership @ CountVectorizer(ngram_range=(1, 2)).fit_transform(texts)
    return Review(normalize(membership @ features), compute_tfidf(term_counts), topics < 3)


def load_review(path):
    """Read an .npz file in the layout of `relfeed evaluate --protocol screening`."""
    with np.load(path) as arrays:
        term_counts = sparse.csr_array((arrays["term_counts"], arrays["term_indices"], arrays["term_indptr"]))
        embeddings = normalize(arrays["features"].astype(np.float32))
        return Review(embeddings, compute_tfidf(term_counts), arrays["relevant"].astype(bool))


def compute_tfidf(term_counts):
    tfidf = sparse.csr_array(
        TfidfTransformer(sublinear_tf=True).fit_transform(term_counts.astype(np.float64))
    )
    tfidf.indices, tfidf.indptr = sparse.safely_cast_index_arrays(tfidf)  # liblinear requires int32
    return tfidf


def sample_rows(rng, labels, classes):
    """Return a random row of `labels` with each of `classes`."""
    order = np.argsort(labels, kind="stable")
    starts, stops = (np.searchsorted(labels[order], classes, side) for side in ("left", "right"))
    return order[rng.integers(starts, stops)]


def ensure_cache():
    if not CACHE_PATH.exists():
        if not WORDNET_NOUNS_PATH.exists():
            sys.exit(f"{WORDNET_NOUNS_PATH} is missing: install Debian's wordnet-base, or pass --data")
        print(f"Embedding {ITEM_COUNT:,} WordNet definitions into {CACHE_PATH}, once", flush=True)
        texts, labels = read_wordnet_classes()
        CACHE_PATH.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = CACHE_PATH.with_suffix(".part.npz")
        np.savez(temporary_path, features=embed_texts(texts), labels=labels, texts=texts)
        temporary_path.replace(CACHE_PATH)
    return CACHE_PATH


def read_wordnet_classes():
    """Return the definitions of randomly chosen classes, and the class of each."""
    texts, parents = {}, {}
    for line in WORDNET_NOUNS_PATH.read_text().splitlines():
        if line[0].isdigit():  # the licence header is indented
            pointers, _, definition = line.partition(" | ")
            synset, _, _, _, word, *fields = pointers.split()
            texts[synset] = f"{word.replace('_', ' ')}: {definition.strip()}"
            parents[synset] = next(
                (fields[i + 1] for i, field in enumerate(fields) if field in ("@", "@i")), None
            )

    def list_ancestors(synset):
        return [*list_ancestors(parents[synset]), synset] if synset else []

    subtree_sizes = Counter(ancestor for synset in texts for ancestor in list_ancestors(synset))
    texts_by_root = defaultdict(list)
    for synset, text in texts.items():
        root = next((one for one in list_ancestors(synset) if subtree_sizes[one] <= MAX_CLASS_SIZE), None)
        if subtree_sizes[root] >= MIN_CLASS_SIZE:
            texts_by_root[root].append(text)
    roots = np.random.default_rng(0).permutation(list(texts_by_root))
    items = [(text, label) for label, root in enumerate(roots) for text in texts_by_root[root]]
    return zip(*items[:ITEM_COUNT], strict=True)


def embed_texts(texts):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    model = transformers.AutoModel.from_pretrained(MODEL_NAME)
    features = np.empty((len(texts), model.config.hidden_size), np.float32)
    # Batches of similar length need little padding.
    for rows in np.array_split(np.argsort([len(text) for text in texts]), len(texts) // 64):
        inputs = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            features[rows] = (
                (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1).numpy()
            )
    return normalize(features)


if __name__ == "__main__":
    print(ensure_cache())
