"""A screening round on embeddings and TF-IDF, beside ASReview's default model; and its growth with size.

A round has 10 correct answers, stored durably over gRPC, in a session that chose all its earlier questions.
The peer refits a linear SVM on the same labels and ranks all items, in process. Memory is the worker's peak
resident size above that of an idle one.
"""

import argparse
import re
import sys
from pathlib import Path

import numpy as np
from sklearn.svm import LinearSVC

import relfeed
from tests.benchmarks.datasets import load_review, make_review
from tests.benchmarks.harness import Deployment, Timings, answer_until, time_rounds
from tests.benchmarks.targets import check_maximum, print_results

ASREVIEW_PENALTY, ASREVIEW_BALANCE_RATIO = 0.11, 9.8


def time_peer(timings, name, review, labeled_rows):
    labels = review.is_relevant[labeled_rows]
    with timings.measure(name):
        weights = np.where(labels, 1, labels.mean() / (1 - labels.mean()) / ASREVIEW_BALANCE_RATIO)
        svm = LinearSVC(C=ASREVIEW_PENALTY, random_state=0)
        svm.fit(review.tfidf[labeled_rows], labels, sample_weight=weights / weights.mean())
        np.argsort(-svm.decision_function(review.tfidf))


def create_review_session(client, review, item_count=None):
    """Start from one relevant and one irrelevant item."""
    vectors = {
        "embedding": review.embeddings[:item_count],
        "tfidf": review.tfidf[:item_count].astype(np.float32),
    }
    is_relevant = review.is_relevant[:item_count]
    feedback = {int(is_relevant.argmin()): 0} | {int(is_relevant.argmax()): 1}
    return client.create_session(vectors, method=relfeed.Method(goal="find"), feedback=feedback)


def get_peak_memory(deployment):
    statuses = [
        Path(f"/proc/{process.pid}/status").read_text() for process in deployment.list_server_processes()
    ]
    return sum(1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses)


def measure_review(timings, name, review, label_count, round_count):
    """Time rounds after `label_count` labels, and return the server's memory for the session."""
    with Deployment("sqlite") as deployment:
        [client] = deployment.clients
        warm_up_session = create_review_session(client, review, 50)  # loads the libraries
        warm_up_session.step()
        warm_up_session.delete()
        idle_memory = get_peak_memory(deployment)
        with timings.measure(f"upload, {name}"):
            session = create_review_session(client, review)
        for partial_count, batch_size in (
            (label_count // 10, label_count // 50),
            (label_count, label_count // 6),
        ):
            answer_until(session, review.is_relevant, partial_count, min(batch_size, 1000))
        for _ in range(3):
            time_rounds(
                timings, f"round, {name}", session, review.is_relevant, round_count, question_count=10
            )
            labeled_rows = list(session.feedback())
            for _ in range(2):
                time_peer(timings, f"ASReview's default, {name}", review, labeled_rows)
        with timings.measure(f"check_recall, {name}"):
            session.check_recall()
        return get_peak_memory(deployment) - idle_memory


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", help="also time this review, an .npz file for `evaluate --protocol screening`"
    )
    parser.add_argument("--small", nargs=2, type=int, default=[6000, 3000], metavar=("ITEMS", "LABELS"))
    parser.add_argument("--large", nargs=2, type=int, default=[100_000, 20_000], metavar=("ITEMS", "LABELS"))
    parser.add_argument("--rounds", type=int, default=5, help="in each of three series")
    args = parser.parse_args()

    timings, memory = Timings(), {}
    for name, (item_count, label_count) in {"small": args.small, "large": args.large}.items():
        memory[name] = measure_review(timings, name, make_review(item_count), label_count, args.rounds)
    if args.data:
        measure_review(timings, "--data", load_review(args.data), args.small[1], args.rounds)
    timings.print_table("Screening")
    for name, (item_count, label_count) in {"small": args.small, "large": args.large}.items():
        print(f"  {name}: {item_count:,} items, {label_count:,} labels, {memory[name] / 2**20:,.0f} MiB")
    median, growth = timings.get_median, round(sum(args.large) / sum(args.small), 2)
    return print_results(
        *(
            check_maximum(
                f"round / ASReview's default, {name}",
                median(f"round, {name}") / median(f"ASReview's default, {name}"),
                0.5,
            )
            for name in (["small", "--data"] if args.data else ["small"])
        ),
        check_maximum("round, large / small", median("round, large") / median("round, small"), growth),
        check_maximum("memory, large / small", memory["large"] / memory["small"], growth),
    )


if __name__ == "__main__":
    sys.exit(main())
