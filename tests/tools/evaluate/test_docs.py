"""The code and the commands in the pages on evaluation and screening."""

import csv
import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from relfeed_service.cli import main
from tests.doc_examples import extract_code_blocks
from tests.servers import ROOT
from tests.tools.evaluate.samples import CODES, FEATURES, IDS, format_rows

TOPIC_WORDS = ["randomized", "trial", "aspirin", "prevent", "stroke", "placebo", "platelet", "infarct"]


def write_review(path, record_count):
    """Write a review in which every fifth record is relevant, and return the relevant ids."""
    rng, other_words = np.random.default_rng(0), [f"term{index}" for index in range(200)]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "title", "abstract", "label_included"])
        for index in range(record_count):
            is_relevant = index % 5 == 0
            words = [*rng.choice(other_words, 12), *rng.choice(TOPIC_WORDS, 5 if is_relevant else 1)]
            writer.writerow([f"r{index}", f"Record {index}", ", ".join(words), int(is_relevant)])
    return {f"r{index}" for index in range(0, record_count, 5)}


def list_commands(page):
    """Return the arguments of the page's commands, except those that read an installed data set."""
    lines = re.findall(r"^relfeed evaluate ([^/$\n]*)$", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    assert lines
    return lines


def test_screening_guide_stops_early_at_target_recall(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relevant_ids, prompts = write_review(tmp_path / "records.csv", 400), []

    def answer_prompt(prompt):
        prompts.append(prompt)
        return "y" if "r" + re.search(r"Record (\d+)", prompt)[1] in relevant_ids else ""

    namespace = {"input": answer_prompt}
    for block in extract_code_blocks("docs/screening.md", "python", server):
        exec(block, namespace)
    with namespace["client"]:
        result, included_ids = namespace["result"], set(namespace["included_ids"])
        assert result.reached and result.recall_lower_bound >= 0.95
        assert result.sample_size == len(set(prompts)) == len(prompts) < 330
        assert included_ids <= relevant_ids and len(included_ids) >= 0.95 * len(relevant_ids)
        assert list(namespace["session"].list_disagreements()) == namespace["first_ids"][:1]


@pytest.fixture
def example_files(server, tmp_path, monkeypatch):
    """Create, in the working directory, the files that the commands read."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in extract_code_blocks("docs/evaluate.md", "python", server):
        exec(block, namespace)
    write_review(tmp_path / "review.csv", 60)
    pq.write_table(pa.table({"docno": IDS, "embedding": FEATURES.tolist()}), "documents.parquet")
    pq.write_table(pa.table({"qid": [1], "embedding": FEATURES[:1].tolist()}), "topics.parquet")
    (tmp_path / "qrels.txt").write_text(
        format_rows(([1, 0, *pair] for pair in zip(IDS, CODES, strict=True)), " ")
    )
    (tmp_path / "bm25.run").write_text(format_rows(([1, "Q0", item, 0, -item, "bm25"] for item in IDS), " "))


@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize("command", list_commands("evaluate.md") + list_commands("comparison.md"))
def test_documented_command_succeeds(server, capsys, command):
    size_options = ["--queries", "2"] if "screening" in command else ["--queries", "2", "--pool", "120"]
    status = main(
        ["evaluate", *shlex.split(command), *size_options, "--workers", "1", "--target", server.address]
    )
    output = capsys.readouterr()
    assert status == 0 and output.out, output.err
