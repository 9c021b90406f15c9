import argparse
import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import trustme

import relfeed
from relfeed_service.cli import main
from relfeed_service.cli.evaluate import add_arguments
from tests.servers import RELFEED, Server, wait_until
from tests.tools.evaluate.samples import format_rows

API_KEY = "a-key-for-the-evaluation-tests-0123456789"
SMALL_RUN = ("--queries", "3", "--pool", "100", "--workers", "1")
INTERVAL_KEYS = ["mean", "margin", "versus"]
DATASET_KEYS = ["items", "dimensions", "classes", "metric", "columns", "searches", "pool"]


@pytest.fixture
def run_evaluate(server, capsys, tmp_path, monkeypatch):
    """Return a function that runs the command in an empty directory, and returns its output and its JSON."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        status = main(["evaluate", "--target", server.address, *arguments, "--json", "out.json"])
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out, json.loads((tmp_path / "out.json").read_text())

    return run_command


def make_clusters():
    labels = np.arange(90) % 3
    return np.random.default_rng(0).normal(size=(90, 4)).round(4) + labels[:, None], labels


def test_flags_are_pinned():
    add_arguments(parser := argparse.ArgumentParser())
    expected = """--help --labels --metric --label-column --ignore --keep --decimal --text --qrels --run
        --query-vectors --ids --query-ids --scores --min-grade --protocol --methods --peers --queries --pool
        --batch --rounds --seed --at --ndcg-at --wrong --skip --off-manifold --hybrid --budgets
        --relevant-class --target-recall --confidence --dense-only --measures --against --json --plot --target
        --workers --tls --no-tls --tls-ca --tls-cert --tls-key --tls-server-name"""
    assert set(re.findall(r"(?:^  |, )(--[\w-]+)", parser.format_help(), re.MULTILINE)) == set(
        expected.split()
    )


def test_flags_reach_pinned_protocol_keys(run_evaluate):
    flags = """--methods rocchio --measures hits --queries 2 --pool 30 --batch 3 --rounds 1 --at 7 --ndcg-at 8
        --wrong 0.25 --skip 0.5 --off-manifold --seed 9"""
    assert run_evaluate("digits", *flags.split())[1]["protocol"] == {
        "task": "feedback",
        "methods": ["rocchio"],
        "measures": ["hits"],
        "start": "held_out",
        "queries": 2,
        "pool": 30,
        "batch": 3,
        "rounds": 1,
        "at": 7,
        "ndcg_at": 8,
        "wrong": 0.25,
        "skip": 0.5,
        "off_manifold": True,
        "hybrid": False,
        "seed": 9,
        "budgets": [10, 20, 40],
        "target_recall": 0.95,
        "confidence": 0.95,
        "dense_only": False,
    }


def test_private_server_run_writes_every_measure_under_pinned_keys(tmp_path):
    measures = "map,ndcg,precision,hits,found,calibration,left,refined"
    command = [RELFEED, "evaluate", "digits", "synthetic", *SMALL_RUN, "--peers", "--measures", measures]
    command += ["--methods", "auto", "--against", "claprid", "--json", "out.json", "--plot", "out.png"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads((tmp_path / "out.json").read_text())
    assert list(report) == ["protocol", "datasets", "mean"]
    assert list(report["datasets"]["digits"]) == [*DATASET_KEYS, "labels", "scopes", "methods"]
    assert list(report["mean"]["methods"]) == [
        *("no_feedback", "random_questions", "auto", "claprid", "qdrant_average_vector", "qdrant_best_score"),
        *(
            "rocchio_push_0.5",
            "rocchio_push_2",
            "rocchio_textbook",
            "asreview_svm",
            "svm_top",
            "svm_top_wide",
        ),
        *("svm_margin", "svm_margin_wide", "continuous_active_learning", "gp_ucb", "manifold_ranking"),
    ]
    digits, synthetic = (report["datasets"][name]["methods"]["auto"] for name in ("digits", "synthetic"))
    assert np.shape(digits.pop("scope")) == (5, 10)
    assert {measure: list(result) for measure, result in digits.items()} == {
        **dict.fromkeys(["map", "ndcg", "precision", "hits", "found"], INTERVAL_KEYS),
        "calibration": ["ece", "brier", "constant_brier", "bins"],
        "left": ["mean_estimate", "mean_truth", "mean_absolute_error", "median_relative_error"],
        "refined": ["refined_query", "average_vector", "gain", "gain_margin"],
    }
    assert list(digits["calibration"]["bins"]) == ["items", "probability_sum", "relevant"]
    assert list(digits["map"]["versus"]) == ["no_feedback", "random_questions", "claprid", "best_peer"]
    expected_mean = np.mean([digits["map"]["mean"], synthetic["map"]["mean"]], axis=0)
    assert report["mean"]["methods"]["auto"]["map"]["mean"] == pytest.approx(expected_mean)
    printed_row = re.search(r"^auto +(.*)", process.stdout, re.MULTILINE)[1].split()
    assert printed_row[:5] == [f"{value:.3f}" for value in digits["map"]["mean"]]


def test_claprid_protocol_reports_each_class(run_evaluate):
    _, report = run_evaluate("synthetic", "--protocol", "claprid", "--methods", "rocchio", *SMALL_RUN)
    result = report["datasets"]["synthetic"]["methods"]["rocchio"]["precision"]
    assert list(result) == [*INTERVAL_KEYS, "by_class"]
    assert set(result["by_class"]) < set("0123456789") and np.shape(list(result["by_class"].values()))[1] == 5


def test_spreadsheet_csv_gives_same_results_as_npz(run_evaluate, tmp_path):
    features, labels = make_clusters()
    np.savez(tmp_path / "clean.npz", features=features, labels=labels)
    rows = [";".join([*map(str, row), "cba"[label]]) for row, label in zip(features, labels, strict=True)]
    content = "Measurements;;;;\n;;;;\nw;x;y;z;Class\n" + "\n\n".join(rows).replace(".", ",")
    (tmp_path / "sheet.csv").write_text(content, "utf-8-sig")
    output, report = run_evaluate("clean.npz", "sheet.csv", *SMALL_RUN, "--methods", "auto")
    assert report["datasets"]["sheet"]["methods"] == report["datasets"]["clean"]["methods"]
    assert "labels from column 'Class'" in output


@pytest.fixture
def query_files(tmp_path):
    """Write one set of judged queries as own.npz, and as documents.npz with TREC files."""
    features, labels = make_clusters()
    queries, is_relevant = features[:4] + 0.5, labels[:4, None] == labels
    scores = is_relevant + np.random.default_rng(1).normal(size=is_relevant.shape)
    np.savez(
        tmp_path / "own.npz",
        features=features,
        queries=queries,
        qrels=np.argwhere(is_relevant),
        scores=scores,
    )
    np.savez(tmp_path / "documents.npz", features=features, ids=[f"d{row}" for row in range(90)])
    np.savez(tmp_path / "queries.npz", features=queries, ids=range(4))
    (tmp_path / "qrels").write_text(
        format_rows(([q, 0, f"d{row}", 1] for q, row in np.argwhere(is_relevant)), " ")
    )
    lines = ([query, "Q0", f"d{row}", 0, score, "x"] for (query, row), score in np.ndenumerate(scores))
    (tmp_path / "run").write_text(format_rows(lines, " "))
    return is_relevant, scores


@pytest.mark.parametrize("protocol", ["standard", "judge"])
def test_trec_files_give_same_results_as_npz_and_start_from_engine_order(run_evaluate, query_files, protocol):
    from sklearn.metrics import ndcg_score

    options = (
        "--protocol",
        protocol,
        "--methods",
        "auto,top+svm",
        "--peers",
        "--pool",
        "50",
        "--plot",
        "out.png",
    )
    output, report = run_evaluate("own.npz", *options)
    trec_options = ("documents.npz", "--qrels", "qrels", "--run", "run", *options)
    methods = report["datasets"]["own"]["methods"]
    assert (
        run_evaluate(*trec_options, "--query-vectors", "queries.npz")[1]["datasets"]["documents"]["methods"]
        == methods
    )
    assert "nDCG at 10" in output and "gp_ucb_fused" in methods
    methods_without_queries = run_evaluate(*trec_options)[1]["datasets"]["documents"]["methods"]
    for name in ("no_feedback", "auto", "top+svm", "gp_ucb_fused"):
        for results in (methods, methods_without_queries):
            assert results[name]["ndcg"]["mean"][0] == pytest.approx(ndcg_score(*query_files, k=10))


def test_judge_protocol_reports_each_budget(run_evaluate):
    _, report = run_evaluate("synthetic", "--protocol", "judge", "--budgets", "8,3", "--peers", *SMALL_RUN)
    summary = report["datasets"]["synthetic"]
    assert summary["labels"] == [0, 3, 8]
    assert list(summary["methods"]) == [
        *("no_feedback", "rerank_top", "auto", "rerank_top_fused", "graph_rerank", "graph_rerank_fused"),
        *("qdrant_feedback_fused", "gp_ucb", "gp_ucb_fused"),
    ]
    assert list(summary["methods"]["auto"]) == ["map", "ndcg", "hits", "calibration"]


def test_screening_protocol_reports_pinned_keys_and_plots_recall(run_evaluate, tmp_path):
    features, labels = make_clusters()
    rows = [
        [f"topic{label} item{row}", f'"{features[row].tolist()}"', int(label == 0)]
        for row, label in enumerate(labels)
    ]
    (tmp_path / "review.csv").write_text(format_rows([["title", "embedding", "included"], *rows]))
    np.savez(tmp_path / "dense.npz", features=features, relevant=labels == 0)
    options = ("--queries", "2", "--target-recall", "0.8", "--confidence", "0.9", "--plot", "out.svg")
    output, report = run_evaluate("review.csv", "dense.npz", "--protocol", "screening", *options)
    summary = report["datasets"]["review"]
    assert list(summary) == [*DATASET_KEYS, "terms", "relevant_class", "relevant", "screened", "methods"]
    assert list(summary["methods"]) == ["random_order", "auto:goal=find", "asreview_tfidf", "asreview_svm"]
    assert list(report["mean"]["methods"]) == ["random_order", "auto:goal=find", "asreview_svm"]
    result = summary["methods"]["asreview_tfidf"]
    assert list(result) == ["screened_at_target", "screened_at_stop", "recall_at_stop", "recall"]
    assert list(result["recall_at_stop"]) == [*INTERVAL_KEYS, "minimum"]
    assert result["screened_at_target"]["mean"] == pytest.approx((1 + 24) / 90)  # one irrelevant example
    assert result["screened_at_target"]["versus"]["best_peer"]["mean"] == 0
    assert (
        "Fraction screened at 80% recall" in output and "items screened" in (tmp_path / "out.svg").read_text()
    )


def test_dataset_name_with_markup_is_escaped(run_evaluate, tmp_path):
    name = "$\\bad{x$ <b> {0}\x1b[2J"
    np.savez(tmp_path / f"{name}.npz", *make_clusters())
    output, _ = run_evaluate(f"{name}.npz", *SMALL_RUN, "--methods", "rocchio", "--plot", "out.svg")
    assert output.startswith("$\\bad{x$ <b> {0}\\x1b[2J: 90 items")
    assert "$\\bad{x$ &lt;b&gt; {0}\\x1b[2J" in (tmp_path / "out.svg").read_text()


def test_one_search_without_rounds_has_no_margin(run_evaluate):
    output, report = run_evaluate(
        "digits", *SMALL_RUN, "--queries", "1", "--rounds", "0", "--plot", "out.pdf"
    )
    assert report["datasets"]["digits"]["methods"]["auto"]["map"]["margin"] == [None]
    assert "nan" not in output


def test_circles_claprid_selects_mostly_outer_circle(run_evaluate):
    _, report = run_evaluate("circles", "--plot", "circles.png")
    assert list(report) == ["points", "picks"]
    outer_counts = {name: sum(row < 20 for row in rows["0.05"]) for name, rows in report["picks"].items()}
    assert outer_counts["claprid"] >= 4 > outer_counts["covted"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nothing.npz", "nothing.npz: no such file"),
        ("digits --methods clapid", "'clapid'"),
        ("digits --methods claprid:alpha=-1", "alpha must be"),
        ("digits --methods claprid:neighbours=many", "neighbours .*'many'"),
        ("digits --methods gp_ucb_fused", "needs engine scores"),
        ("digits --protocol judge --methods svm_top", "svm_top does not apply"),
        ("digits --protocol judge --measures left", "measures of --protocol judge"),
        ("digits --protocol screening", "--pool does not apply"),
        ("digits --budgets 5", "--budgets does not apply"),
        ("digits --run a.run", "require --qrels"),
        ("digits --qrels a", "requires --query-vectors"),
        ("a.csv --json a.csv", "is an input"),
        ("digits --plot nowhere/a.png", "cannot write"),
        ("digits --wrong 10", "must be from 0 to 1"),
        ("digits --measures mrr", "'mrr' is not one of"),
    ],
)
def test_invalid_arguments_fail_with_cause(server, capsys, arguments, cause):
    try:
        status = main(["evaluate", *arguments.split(), *SMALL_RUN, "--target", server.address])
    except SystemExit as exit_request:
        status = exit_request.code
    assert status and re.search(cause, capsys.readouterr().err)


def test_target_uses_api_key_from_environment_and_is_cleaned_up(tmp_path, monkeypatch, capsys):
    with (
        Server(tmp_path, env={"RELFEED_API_KEYS": f"us:{API_KEY}"}) as server,
        relfeed.Client(server.address, api_key=API_KEY) as client,
    ):
        arguments = ["evaluate", "digits", "--target", server.address, *SMALL_RUN]
        assert main(arguments) == 1 and "key" in capsys.readouterr().err
        monkeypatch.setenv("RELFEED_API_KEY", API_KEY)
        assert main(arguments) == 0
        assert main([*arguments, "--methods", "auto,clapid"]) == 1
        with subprocess.Popen([RELFEED, *arguments, "--queries", "0"]) as process:
            wait_until(client.list_sessions)
            process.send_signal(signal.SIGTERM)
        assert process.returncode == 130
        assert client.list_sessions() == client.list_collections() == []


def test_target_with_mutual_tls_succeeds(tmp_path):
    authority, ca_path, identity_path = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "identity.pem")
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(identity_path)
    identity = ["--tls-cert", identity_path, "--tls-key", identity_path]
    with Server(tmp_path, *identity, "--tls-client-ca", ca_path) as server:
        arguments = ["evaluate", "synthetic", *SMALL_RUN, "--methods", "rocchio", "--target", server.address]
        assert main([*arguments, *identity, "--tls-ca", ca_path]) == 0


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_appears_only_on_terminal(server, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert (
        main(["evaluate", "synthetic", *SMALL_RUN, "--methods", "rocchio", "--target", server.address]) == 0
    )
    assert ("0/9" in capsys.readouterr().err) == is_terminal
