"""The choice of feature columns in a table."""

import base64
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sklearn.datasets

from relfeed_service.tools.evaluate.datasets import EvaluationError
from relfeed_service.tools.evaluate.loaders import load_dataset
from relfeed_service.tools.evaluate.loaders.load_options import LoadOptions
from tests.tools.evaluate.samples import (
    FEATURES,
    IDS,
    NAMES,
    assert_sample_loaded,
    format_rows,
    load_file,
    quote_cells,
)


def load_columns(path, columns, **options):
    """Write `columns` and the labels in the format of `path`, and load the file."""
    table = pa.table({**columns, "Label": pa.array(NAMES).dictionary_encode()})
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in table.to_pylist()))
    else:
        rows = [table.column_names, *(record.values() for record in table.to_pylist())]
        path.write_text(format_rows(quote_cells(rows)), "utf-8")
    return load_dataset(str(path), LoadOptions(**options))


def spread_columns(prefix, matrix=FEATURES):
    return {f"{prefix}{index}": values for index, values in enumerate(matrix.T)}


VECTORS, WIDE_FEATURES = FEATURES.tolist(), np.hstack([FEATURES, -FEATURES])
BOXES = np.arange(96).reshape(24, 4).tolist()
METADATA = {"cluster": np.arange(24) % 5, "tsne_x": FEATURES[::-1, 0]}
TABLE_NAMES = ["a.parquet", "a.csv", "a.jsonl"]


@pytest.mark.parametrize("name", TABLE_NAMES)
@pytest.mark.parametrize(
    "columns",
    [
        {"a": FEATURES[:, 0], "b": FEATURES[:, 1], "c": FEATURES[:, 2], "__index_level_0__": IDS},
        {"id": IDS, "price": FEATURES[:, 0], "v": VECTORS},
        {"embedding": pa.array(VECTORS, pa.list_(pa.float64(), 3)), **METADATA},
        {"bbox": BOXES, "textEmbedding": VECTORS, "embedding_model": ["minilm"] * 24},
        {"tokens": BOXES, "vector": VECTORS, **spread_columns("x", WIDE_FEATURES)},
        {**spread_columns("emb_"), **METADATA, "bbox": BOXES},
        {**spread_columns("embedding_dim"), **METADATA, "umap_embedding": BOXES},
    ],
)
def test_table_with_one_evident_embedding_uses_it_alone(tmp_path, name, columns):
    assert_sample_loaded(load_columns(tmp_path / name, columns))


@pytest.mark.parametrize("name", TABLE_NAMES)
@pytest.mark.parametrize(
    ("columns", "pattern", "cause"),
    [
        ({"v": WIDE_FEATURES.tolist(), "bbox": BOXES}, "v", "'v', 'bbox'"),
        (
            {"text_embedding": WIDE_FEATURES.tolist(), "image_embedding": VECTORS},
            "text_embedding",
            "'image_emb",
        ),
        ({**spread_columns("f", WIDE_FEATURES), **METADATA}, "f*", "column 'cluster', column 'tsne_x'"),
        ({**spread_columns("", WIDE_FEATURES), **METADATA}, "[0-9]*", "column 'cluster', column 'tsne_x'"),
        ({**spread_columns("f", WIDE_FEATURES), "bbox": BOXES}, "f*", "'bbox', 'f\\*'"),
    ],
)
def test_table_with_ambiguous_embedding_requires_keep(tmp_path, name, columns, pattern, cause):
    with pytest.raises(EvaluationError, match=f"{cause}.*--keep"):
        load_columns(tmp_path / name, columns)
    dataset = load_columns(tmp_path / name, columns, kept_columns=(pattern,))
    np.testing.assert_array_equal(dataset.features, WIDE_FEATURES)
    assert load_columns(tmp_path / name, columns, kept_columns=("*",)).features.shape[1] > 6


def test_short_list_beside_more_numeric_columns_requires_keep(tmp_path):
    columns = {"position": FEATURES[:, :2].tolist(), **dict(zip("abc", FEATURES.T, strict=True))}
    with pytest.raises(EvaluationError, match="'position' may be an embedding"):
        load_columns(tmp_path / "a.parquet", columns)
    assert_sample_loaded(load_columns(tmp_path / "a.parquet", columns, ignored_columns=("position",)))


def test_columns_named_like_derived_metadata_require_ignore_or_keep(tmp_path):
    path, columns = tmp_path / "a.csv", {**spread_columns("x"), **METADATA}
    with pytest.raises(
        EvaluationError, match=r"column 'cluster', column 'tsne_x' .*--ignore 4,5 or --keep 4,5"
    ):
        load_columns(path, columns)
    assert_sample_loaded(load_columns(path, columns, ignored_columns=("4", "5")))
    assert load_columns(path, columns, kept_columns=("4", "5")).features.shape == (24, 5)
    assert_sample_loaded(load_columns(path, spread_columns("umap_")))


@pytest.mark.parametrize("name", ["digits", "iris", "wine", "breast_cancer"])
def test_scikit_learn_frame_saved_by_pandas_loads(tmp_path, name):
    bunch = getattr(sklearn.datasets, f"load_{name}")(as_frame=True)
    np.testing.assert_allclose(load_file(tmp_path / "a.csv", bunch.frame.to_csv()).features, bunch.data)


def test_one_hot_columns_are_joined_with_other_features(tmp_path):
    columns = {"height": FEATURES[:, 0], **spread_columns("soil_", np.eye(4)[np.arange(24) % 4])}
    assert load_columns(tmp_path / "a.csv", columns).features.shape == (24, 5)


@pytest.mark.parametrize("name", ["embedding", "payload"])
@pytest.mark.parametrize(
    "cells",
    [
        [[vector] for vector in VECTORS],
        [vector.tobytes() for vector in FEATURES],
        pa.array([vector.tobytes() for vector in FEATURES], pa.binary(24)),
        [{"size": 3, "values": vector} for vector in VECTORS],
        [base64.b64encode(np.tile(vector, 8)).decode() for vector in FEATURES],
    ],
    ids=["nested", "binary", "fixed binary", "struct", "base64"],
)
def test_unreadable_embedding_raises_error_naming_column(tmp_path, name, cells):
    path = tmp_path / "a.parquet"
    for other_columns in ({"token_count": IDS % 5}, {"bbox": BOXES}):
        with pytest.raises(EvaluationError, match=f"column '{name}' may be the embedding"):
            load_columns(path, {name: cells, **other_columns})
    assert_sample_loaded(load_columns(path, {name: cells, "vector": VECTORS}))
    assert_sample_loaded(load_columns(path, {name: cells, **spread_columns("x")}, ignored_columns=(name,)))


def test_parquet_tensor_and_float16_columns_load(tmp_path):
    path = tmp_path / "a.parquet"
    assert_sample_loaded(load_columns(path, {"v": pa.FixedShapeTensorArray.from_numpy_ndarray(FEATURES)}))
    dataset = load_columns(path, {"v": list(FEATURES.astype(np.float16)), "tags": [["a"]] * 24})
    np.testing.assert_array_equal(dataset.features, FEATURES.astype(np.float16))


@pytest.mark.parametrize("cell", [None, [1.0], [1.0, None, 2.0]])
def test_invalid_parquet_vector_raises_error_naming_row(tmp_path, cell):
    with pytest.raises(EvaluationError, match="row 24, column 'v'"):
        load_columns(tmp_path / "a.parquet", {"v": [*VECTORS[1:], cell]})
