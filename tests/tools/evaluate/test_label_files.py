"""Labels in a separate file, and the formats that need one: TensorFlow projector and word2vec."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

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
    write_file,
)

WORDS = ["the", '"', ",", "nan", "7", '"a"b', "label", '"', "#", *(f"word{n}" for n in range(14)), "total"]


def format_columns(*columns, delimiter="\t"):
    return format_rows(zip(*columns, strict=True), delimiter)


@pytest.fixture
def load_labels(tmp_path):
    """Return a function that loads the sample's vectors with the given text as the labels file."""

    def load_with_labels(content, **options):
        labels_path = write_file(tmp_path / "labels.txt", content)
        return load_file(
            tmp_path / "vectors.tsv", format_rows(FEATURES, "\t"), labels_path=labels_path, **options
        )

    return load_with_labels


EQUIVALENT_FILES = {
    "one a line": format_columns(NAMES),
    "header and byte-order mark": "\ufeffLabel\r\n" + "\r\n".join(NAMES),
    "other header": format_columns(["species", *NAMES]),
    "integers and floats": format_columns([f"{code}{'.0' * (n % 2)}" for n, code in enumerate(CODES)]),
    "spaces in every label": format_columns([f"class {code}" for code in CODES]),
    "commas in some labels": format_columns(np.array(["tench, Tinca", "hen", "cock"])[CODES]),
    "quoted commas": format_columns([f'"{code}, a"' for code in CODES]),
    "quote as a class": format_columns(np.array(['"', "a", "b"])[CODES]),
    "projector metadata": format_columns(["Index", *range(24)], ["Label", *CODES]),
    "projector metadata with quotes": format_columns(["word", *WORDS], ["kind", *NAMES], ["count", *IDS]),
    "title": "Exported today\n\n" + format_columns(["Index", *range(24)], ["Label", *CODES]),
    "pandas series": format_columns(["", *range(24)], ["0", *NAMES], delimiter=","),
    "CSV": format_columns(["file", *IDS], ["class", *NAMES], delimiter=", "),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_labels_file_variant_loads(load_labels, variant):
    assert_sample_loaded(load_labels(EQUIVALENT_FILES[variant]))


@pytest.mark.parametrize("missing", ["nan", "NaN", "NA", "<NA>", "None", "null", "N/A"])
def test_missing_label_raises_error_naming_line(load_labels, missing):
    with pytest.raises(EvaluationError, match=r"--labels .*labels.txt: line 24, .* missing label"):
        load_labels(format_columns([*CODES[1:], missing]))


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", ", ", " "])
@pytest.mark.parametrize("other_column", [IDS, [f"{n}.jpg" for n in IDS], FEATURES[:, 0]])
def test_second_column_without_header_requires_label_column(load_labels, delimiter, other_column):
    content = format_columns(other_column, np.array(["cat", "dog", "hen"])[CODES], delimiter=delimiter)
    with pytest.raises(EvaluationError, match=r"2 columns.*--label-column"):
        load_labels(content)
    assert_sample_loaded(load_labels(content, label_column="2"))


def test_several_candidate_columns_require_label_column(load_labels):
    content = format_columns(["split", *["train", "test"] * 12], ["kind", *NAMES])
    with pytest.raises(EvaluationError, match=r"column 'split' or column 'kind' .*--label-column"):
        load_labels(content)
    assert_sample_loaded(load_labels(content, label_column="kind"))


@pytest.mark.parametrize("labels", [NAMES[1:], [*NAMES, "cat"]])
def test_wrong_label_count_raises_error(load_labels, labels):
    with pytest.raises(EvaluationError, match="24 items need one label each"):
        load_labels(format_columns(labels))


def test_labels_load_from_npy_and_parquet(tmp_path):
    np.save(tmp_path / "x.npy", FEATURES)
    np.save(tmp_path / "y.npy", NAMES)
    pq.write_table(pa.table({"id": IDS, "label": NAMES}), tmp_path / "y.parquet")
    write_file(tmp_path / "x.csv", format_rows([range(3), *FEATURES]))
    for features_name in ("x.npy", "x.csv"):
        for labels_name in ("y.npy", "y.parquet"):
            options = LoadOptions(labels_path=tmp_path / labels_name)
            assert_sample_loaded(load_dataset(str(tmp_path / features_name), options))
    with pytest.raises(EvaluationError, match="--labels"):
        load_dataset(str(tmp_path / "x.npy"), LoadOptions())


def test_labels_in_other_order_are_matched_by_id(tmp_path):
    labels_path = write_file(tmp_path / "y.csv", format_columns(["id", *IDS[::-1]], ["label", *NAMES[::-1]]))
    content = format_rows([["id", "a", "b", "c"], *([n, *row] for n, row in zip(IDS, FEATURES, strict=True))])
    dataset = load_file(tmp_path / "x.csv", content, labels_path=labels_path)
    assert dataset.relevance.names == list(NAMES[:3])


@pytest.mark.parametrize("count_line", ["24 3\n", ""], ids=["word2vec", "GloVe"])
@pytest.mark.parametrize("line_ending", ["\n", " \n"])
def test_word_vector_text_loads(tmp_path, count_line, line_ending):
    words = WORDS if count_line else WORDS[::-1]
    content = count_line + format_rows(
        ([w, *row] for w, row in zip(words, FEATURES, strict=True)), " ", line_ending
    )
    labels_path = write_file(tmp_path / "labels.txt", format_columns(NAMES))
    assert_sample_loaded(load_file(tmp_path / "words.vec", content, labels_path=labels_path))


def test_word2vec_with_numeric_words_or_missing_lines(tmp_path):
    lines = format_rows(([n, *row] for n, row in zip(IDS, FEATURES, strict=True)), " ")
    labels_path = write_file(tmp_path / "labels.txt", format_columns(NAMES))
    assert_sample_loaded(load_file(tmp_path / "nodes.txt", "24 3\n" + lines, labels_path=labels_path))
    with pytest.raises(EvaluationError, match="declares 25 vectors, but the file has 24"):
        load_file(tmp_path / "nodes.txt", "25 3\n" + lines, labels_path=labels_path)
