"""Files of vectors with class labels."""

import bz2
import gzip
import io
import json
import struct
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relfeed_service.tools.evaluate.datasets import EvaluationError
from relfeed_service.tools.evaluate.loaders import load_dataset
from relfeed_service.tools.evaluate.loaders.load_options import LoadOptions
from tests.tools.evaluate.samples import (
    CODES,
    FEATURES,
    IDS,
    NAMES,
    assert_sample_loaded,
    format_rows,
    load_file,
    quote_cells,
)

HEADER = ["a", "b", "c", "label"]
ROWS = [[*map(str, row), str(name)] for row, name in zip(FEATURES.tolist(), NAMES, strict=True)]


def use_decimal_commas(rows):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


def prepend_column(name, cells):
    return [[name, *HEADER], *([str(cell), *row] for cell, row in zip(cells, ROWS, strict=True))]


def replace_cell(row_index, column_index, cell):
    rows = [list(cells) for cells in ROWS]
    rows[row_index][column_index] = cell
    return rows


def format_vector_table(template, delimiter=",", header=("vector", "label")):
    return format_rows([header, *([template.format(*row), row[3]] for row in ROWS)], delimiter)


def load_csv(directory, content, **options):
    return load_file(Path(directory, "data.csv"), content, **options)


CLEAN_CSV = format_rows([HEADER, *ROWS])
EQUIVALENT_CSVS = {
    "clean": CLEAN_CSV,
    "German Excel": "\ufeff" + format_rows(use_decimal_commas([HEADER, *ROWS]), ";", "\r\n"),
    "sep line": "sep=;\n" + format_rows([HEADER, *ROWS], ";"),
    "quoted decimal commas": format_rows(quote_cells(use_decimal_commas([HEADER, *ROWS]))),
    "comma and space": format_rows([HEADER, *ROWS], ", "),
    "comma and space, numeric labels": format_rows(
        [HEADER, *([*r[:3], str(n % 3)] for n, r in enumerate(ROWS))], ", "
    ),
    "comma and space, numbers in text": format_rows(
        prepend_column("note", [f"no 1 2 {n} a" for n in IDS]), ", "
    ),
    "comma and space, quoted text": format_rows(prepend_column("note", [f'"a, b{n}"' for n in IDS]), ", "),
    "padded bars": format_rows([HEADER, *ROWS], " | "),
    "spaces": format_rows([[*row[:3], f'"{row[3]}"'] for row in [HEADER, *ROWS]], "  "),
    "tabs and multiline text": format_rows(prepend_column("note", [f'"a\nb{n}"' for n in IDS]), "\t"),
    "title with a comma": "Animals, measured in 2024\n\n" + CLEAN_CSV,
    "title and no header": "Animals\n" + format_rows(ROWS),
    "empty column": format_rows([[row[0], "", *row[1:], ""] for row in [HEADER, *ROWS]]),
    "other label name": CLEAN_CSV.replace("label", "Species"),
    "other label name and remarks": format_rows(prepend_column("note", ["", "seen", "seen"] * 8)).replace(
        "label", "kind"
    ),
    "label first": format_rows([[row[3], *row[:3]] for row in [HEADER, *ROWS]]),
    "numeric column names": CLEAN_CSV.replace("a,b,c", "400,410,420"),
    "pandas index": format_rows(prepend_column("", range(24))),
    "pandas index saved twice": format_rows(prepend_column("Unnamed: 0", range(24))),
    "named ids": format_rows(prepend_column("imageId", IDS)),
    "file names": format_rows(prepend_column("photo", [f"{n}.jpg" for n in IDS])),
    "row numbers and no header": format_rows(prepend_column("", range(1, 25))[1:]),
    "feature named index": CLEAN_CSV.replace("a,b,c", "refractive index,b,c"),
    "numbered classes": format_rows(
        [HEADER, *([*r[:3], f"{n % 3}{'.0' * (n % 2)}"] for n, r in enumerate(ROWS))]
    ),
    "class named y": format_rows([[*row[:3], "ynm"[n % 3]] for n, row in enumerate(ROWS)]),
    "decomposed accent": format_rows([HEADER, *replace_cell(2, 3, "cafe\u0301")]),
    "minus signs": CLEAN_CSV.replace("-", "\N{MINUS SIGN}"),
    "lists": format_vector_table('"[{}, {}, {}]"'),
    "NumPy arrays": format_vector_table("[ {}  {}  {} ]"),
    "NumPy scalars": format_vector_table('"[np.float32({}), np.float32({}), np.float32({})]"'),
    "NumPy repr": format_vector_table('"array([{}, {},\n   {}], dtype=float32)"'),
    "tensors": format_vector_table('"tensor([{}, {}, {}])"'),
    "Postgres arrays": format_vector_table("{{{},{},{}}}", "\t"),
    "tuples": format_vector_table('"({}, {}, {})"'),
    "space-separated cells": format_vector_table("{} {} {}", header=("v", "label")),
    "comma-separated cells": format_vector_table("{},{},{}", "\t"),
    "semicolon-separated cells": format_vector_table("{};{};{}"),
}


@pytest.mark.parametrize("variant", EQUIVALENT_CSVS)
def test_csv_variant_loads_like_clean_file(tmp_path, variant):
    assert_sample_loaded(load_csv(tmp_path, EQUIVALENT_CSVS[variant]))


@settings(max_examples=150)
@given(
    delimiter=st.sampled_from([",", ";", "\t", "|", ", "]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    flags=st.sets(st.sampled_from(["bom", "commas", "quotes", "title", "upper", "index", "headerless"])),
    blank_rows=st.lists(st.tuples(st.integers(0, 24), st.integers(0, 5)), max_size=4),
)
def test_csv_with_combined_variations_loads_like_clean_file(delimiter, line_ending, flags, blank_rows):
    rows = prepend_column("id", range(24)) if "index" in flags else [HEADER, *ROWS]
    rows[0] = [name.upper() if "upper" in flags else name for name in rows[0]]
    rows = rows[1:] if "headerless" in flags else rows
    rows = use_decimal_commas(rows) if "commas" in flags else rows
    rows = quote_cells(rows) if "quotes" in flags or ("commas" in flags and "," in delimiter) else rows
    for index, cell_count in blank_rows:
        rows.insert(index, [""] * cell_count)
    rows = [["Our animals", "", ""], *rows] if "title" in flags else rows
    with tempfile.TemporaryDirectory() as directory:
        assert_sample_loaded(
            load_csv(directory, "\ufeff" * ("bom" in flags) + format_rows(rows, delimiter, line_ending))
        )


AMBIGUOUS_NUMBERS_CSV = "a;b;label\n" + "".join(f"{n % 5};{n % 4 + 1}.250;{n % 2}\n" for n in range(24))
INVALID_CSVS = {
    "line 4, column 'b' is empty": format_rows([HEADER, *replace_cell(2, 1, "")]),
    "line 2, column 'a' contains 'NaN'": format_rows([HEADER, *replace_cell(0, 0, "NaN")]),
    "line 3, column 'c' contains '1e999'": format_rows([HEADER, *replace_cell(1, 2, "1e999")]),
    r"line 3, column 'a' contains '\(1.5\)'": format_rows([HEADER, *replace_cell(1, 0, "(1.5)")]),
    "line 2, column 'c' is empty": format_rows(
        [["kind", "a", "b", "c"], ["cat", 1, 2, ""], *([r[3], *r[:3]] for r in ROWS)]
    ),
    "line 1, column 1 contains 'NA'": format_rows([["NA", "NA", "NA", "cat"], *ROWS]),
    "contains '0%'.*--ignore 1": format_rows(prepend_column("rate", [f"{n}%" for n in range(24)])),
    "contains '1 250.5'.*plain number": format_rows(prepend_column("price", ["1 250.5", "2 500.5"] * 12)),
    "line 5, column 'label' is empty": format_rows([HEADER, *replace_cell(3, 3, "")]),
    "contains 'Cat', and line 2": format_rows([HEADER, *replace_cell(3, 3, "Cat")]),
    "line 2 has 7 fields, but the header in line 1 has 4": format_rows(use_decimal_commas([HEADER, *ROWS])),
    "points and decimal commas are mixed": format_rows([HEADER, *replace_cell(5, 0, "1,5")], ";"),
    "decimal mark or a thousands separator": AMBIGUOUS_NUMBERS_CSV,
    "unclosed quote": format_rows([HEADER, *replace_cell(5, 3, '"cat')]),
    "summary row": CLEAN_CSV + "1.5,2.5,3.5,Total\n",
    "--ignore 1, or --keep 1": format_rows(prepend_column("sku", IDS)),
    "column 'class' or column 'label' may contain": format_rows(prepend_column("class", CODES)),
    "--label-column": format_rows([[*row[:3], str(code)] for row, code in zip(ROWS, CODES, strict=True)]),
    "If that row is a header": CLEAN_CSV.replace("a,b,c,label", "400,410,420,species"),
    "not a complete vector": "v,label\n" + "[1.5 ... 2.5],cat\n" * 5,
    "other vectors have 2": "v,label\n" + "[1.5 2.5],cat\n" * 5 + "[1 2 3],dog\n",
    "not UTF-8": CLEAN_CSV.encode("utf-16"),
    "same label": format_rows([[*row[:3], "cat"] for row in ROWS]),
    "no column of numbers": format_rows([["text", "label"], *([f"a {row[3]}", row[3]] for row in ROWS)]),
    "header but no rows": format_rows([HEADER]),
    "is empty": "\n\n",
}


@pytest.mark.parametrize("cause", INVALID_CSVS)
def test_invalid_or_ambiguous_csv_raises_error_with_cause(tmp_path, cause):
    with pytest.raises(EvaluationError, match=f"data.csv: .*{cause}"):
        load_csv(tmp_path, INVALID_CSVS[cause])


def test_options_resolve_ambiguous_csv(tmp_path):
    assert load_csv(tmp_path, AMBIGUOUS_NUMBERS_CSV, decimal_mark=",").features[0, 1] == 1250
    assert load_csv(tmp_path, AMBIGUOUS_NUMBERS_CSV, decimal_mark=".").features[0, 1] == 1.25
    with_skus = format_rows(prepend_column("sku", IDS))
    assert_sample_loaded(load_csv(tmp_path, with_skus, ignored_columns=("SKU",)))
    summary = load_csv(tmp_path, with_skus, ignored_columns=("1",)).load_summary
    assert summary == "labels from column 'label'; left out: column 'sku'"
    np.testing.assert_array_equal(load_csv(tmp_path, with_skus, kept_columns=("sku",)).features[:, 0], IDS)
    assert_sample_loaded(
        load_csv(tmp_path, format_rows(prepend_column("class", CODES)), label_column="class")
    )
    assert_sample_loaded(load_csv(tmp_path, INVALID_CSVS["--label-column"], label_column="4"))
    assert_sample_loaded(load_csv(tmp_path, INVALID_CSVS["If that row is a header"], label_column="species"))
    with pytest.raises(EvaluationError, match="no columns are named 'kind'"):
        load_csv(tmp_path, CLEAN_CSV, label_column="kind")


@settings(max_examples=300)
@given(st.text('019.,;-e \t\n"[]()a\0', max_size=60), st.sampled_from(["", "x,label\n", CLEAN_CSV]))
def test_arbitrary_text_loads_or_raises_evaluation_error(suffix, prefix):
    with tempfile.TemporaryDirectory() as directory:
        try:
            assert np.isfinite(load_csv(directory, prefix + suffix).features).all()
        except EvaluationError as error:
            assert "data.csv: " in str(error)


def test_csv_longer_than_chunk_keeps_rows_and_line_numbers(tmp_path):
    dataset = load_csv(tmp_path, format_rows(ROWS * 200))
    np.testing.assert_array_equal(dataset.features, np.tile(FEATURES, (200, 1)))
    with pytest.raises(EvaluationError, match="line 4801"):
        load_csv(tmp_path, format_rows(ROWS * 200) + "1,x,2,cat\n")


JSON_RECORDS = [{"id": n, "embedding": FEATURES[n].tolist(), "label": str(NAMES[n])} for n in range(24)]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in JSON_RECORDS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv.gz", gzip.compress(CLEAN_CSV.encode())),
        ("a.TSV.BZ2", bz2.compress(CLEAN_CSV.replace(",", "\t").encode())),
        ("a.csv.zst", pa.compress(CLEAN_CSV.encode(), "zstd", asbytes=True)),
        ("a.jsonl", JSON_LINES),
        ("a.ndjson", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_compressed_text_and_json_lines_load(tmp_path, name, content):
    assert_sample_loaded(dataset := load_file(tmp_path / name, content))
    assert dataset.name == "a"


def test_json_array_raises_error_naming_json_lines(tmp_path):
    with pytest.raises(EvaluationError, match="expected JSON Lines"):
        load_file(tmp_path / "a.json", json.dumps(JSON_RECORDS))


def test_npz_loads_arrays_by_alternative_names(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, features=FEATURES, labels=CODES, classes=NAMES[:3], metric="dot", ids=IDS.astype(object))
    assert_sample_loaded(dataset := load_dataset(str(path), LoadOptions()))
    assert (dataset.name, dataset.metric, dataset.relevance.names) == ("a", "dot", list(NAMES[:3]))
    assert load_dataset(str(path), LoadOptions(metric="euclidean")).metric == "euclidean"
    np.savez(path, X=FEATURES, y=NAMES[:, None])
    assert_sample_loaded(load_dataset(str(path), LoadOptions()))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"features": FEATURES}, "no array is named 'labels'"),
        ({"features": FEATURES, "labels": NAMES.astype(object)}, "array 'labels'.*astype"),
        ({"features": FEATURES, "labels": CODES[1:]}, "24 items need one label each"),
        ({"features": FEATURES, "labels": np.eye(3)[CODES]}, "one label each"),
        ({"features": FEATURES, "labels": np.r_[CODES[1:], np.nan]}, "row 23 .* NaN"),
        ({"features": FEATURES, "labels": np.r_[NAMES[1:], ["nan"]]}, "row 23 .* NaN"),
        ({"features": FEATURES * [1, np.nan, 1], "labels": CODES}, "row 0 .* NaN"),
        ({"features": NAMES, "labels": CODES}, "rows of numbers"),
        ({"features": FEATURES, "labels": CODES, "metric": "l1"}, "the metric is 'l1'"),
    ],
)
def test_invalid_npz_raises_error_with_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(EvaluationError, match=cause):
        load_dataset(str(tmp_path / "a.npz"), LoadOptions())


@pytest.mark.parametrize(
    "name", ["a.npz", "a.npy", "a.parquet", "a-ubyte.gz", "a-ubyte", "a.xlsx", "a.csv.gz", "a.jsonl"]
)
@pytest.mark.parametrize("length", [0, 200])
def test_corrupt_file_raises_error_with_its_name(tmp_path, name, length):
    np.savez(buffer := io.BytesIO(), features=FEATURES)
    with pytest.raises(EvaluationError, match=name):
        load_file(tmp_path / name, buffer.getvalue()[:length])


def test_idx_images_load_with_adjacent_labels_file(tmp_path):
    pixels = np.arange(96, dtype=np.uint8)
    labels = struct.pack(">2I", 0x801, 24) + CODES.astype(np.uint8).tobytes()
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    images = gzip.compress(struct.pack(">4I", 0x803, 24, 2, 2) + pixels.tobytes())
    dataset = load_file(tmp_path / "t10k-images-idx3-ubyte.gz", images)
    np.testing.assert_array_equal(dataset.features, pixels.reshape(24, 4))
    np.testing.assert_array_equal(dataset.relevance.codes, CODES)
