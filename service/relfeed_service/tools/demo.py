"""The demo: a simulated user searches images of digits, with and without feedback."""

from collections.abc import Iterator, Mapping

import numpy as np

import relfeed
from relfeed_service.methods.arrays import FloatArray
from relfeed_service.tools.evaluate.comparison import run_trials
from relfeed_service.tools.evaluate.datasets import ClassLabels, load_digits_dataset
from relfeed_service.tools.evaluate.experiment import Experiment, Trial, prepare_experiment
from relfeed_service.tools.evaluate.protocols import Protocol
from relfeed_service.tools.evaluate.simulation.feedback import simulate_feedback
from relfeed_service.tools.evaluate.simulation.peers import NO_FEEDBACK, FeedbackPeer
from relfeed_service.tools.evaluate.simulation.remote import RemoteMethod, upload_collection

# Nearly any search gets the first 20 digits right, so the cutoff is 100.
_PROTOCOL = Protocol(query_count=30, pool_size=500, cutoff=100)
_BAR_WIDTH, _EXAMPLE_RESULT_COUNT = 20, 30
_SHADES = " .:+#"


def generate_output(client: relfeed.Client) -> Iterator[str]:
    """Run the searches, and yield each line of output as soon as it is known."""
    experiment = prepare_experiment(load_digits_dataset(), _PROTOCOL)
    image_count, search_count = len(experiment.vectors), len(experiment.trials)
    yield f"Searching {image_count:,} images of handwritten digits, {search_count} times."
    yield f"Each round, a simulated user says which of {_PROTOCOL.batch_size} images show the query's digit."
    with upload_collection(client, experiment) as collection:
        methods: dict[str, FeedbackPeer | RemoteMethod] = {
            "no feedback": NO_FEEDBACK,
            "relfeed": RemoteMethod(client, relfeed.Method(), collection),
        }
        measures = run_trials(experiment, methods, concurrency=2)
        precision = {name: measures[name]["hits"] / _PROTOCOL.cutoff for name in methods}
        yield from _format_precision_table(precision)
        yield from _format_hardest_query(
            experiment, experiment.trials[precision["no feedback"][:, 0].argmin()], methods
        )
    yield "\nNext: `relfeed evaluate` compares methods on your own vectors; `relfeed serve` runs the server."


def _format_precision_table(precision: Mapping[str, FloatArray]) -> Iterator[str]:
    yield f"\nPrecision of the first {_PROTOCOL.cutoff} results, averaged over the searches:\n"
    yield ("round  labels" + "".join(f"   {name:{_BAR_WIDTH + 7}}" for name in precision)).rstrip()
    for round_index in range(_PROTOCOL.round_count + 1):
        means = [float(values[:, round_index].mean()) for values in precision.values()]
        bars = "".join(f"   {mean:6.1%} {'#' * round(mean * _BAR_WIDTH):.<{_BAR_WIDTH}}" for mean in means)
        yield f"{round_index:5}  {round_index * _PROTOCOL.batch_size:6}{bars}"
    yield "\nBoth keep confirmed images and drop rejected ones. A lead in round 0 comes from"
    yield "ranking along the data's neighbour graph; what relfeed gains after it comes from the answers."


def _format_hardest_query(
    experiment: Experiment, trial: Trial, methods: dict[str, FeedbackPeer | RemoteMethod]
) -> Iterator[str]:
    classes = experiment.dataset.relevance
    assert isinstance(classes, ClassLabels) and trial.query is not None
    digits = np.array(classes.names)[classes.codes[experiment.dataset_rows]]
    label_count = _PROTOCOL.round_count * _PROTOCOL.batch_size
    yield f"\nThe query that plain search finds hardest is this {trial.class_name}.\n"
    captions = ["", f"The first {_EXAMPLE_RESULT_COUNT} results after {label_count} labels:", ""]
    for name, method in methods.items():
        *_, last_round = simulate_feedback(method.open_search, experiment, trial)
        captions.append(f"{name:12}" + "".join(digits[last_round.result_rows[:_EXAMPLE_RESULT_COUNT]]))
    shades = np.rint(trial.query / trial.query.max() * (len(_SHADES) - 1)).astype(int).reshape(8, 8)
    for row, caption in zip(shades, captions + [""] * len(shades), strict=False):
        yield f"  {''.join(2 * _SHADES[shade] for shade in row)}   {caption}".rstrip()
