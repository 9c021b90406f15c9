"""The example in docs/auto.md runs."""

import numpy as np

from tests.doc_examples import extract_code_blocks


def test_documented_example_finds_the_digit(server):
    names = {}
    for block in extract_code_blocks("docs/auto.md", "python", server):
        exec(block, names)
    names["client"].close()
    digits, likely = names["digits"], names["likely"]
    assert min(likely.probabilities) >= 0.8
    assert np.mean(digits[likely.ids] == 8) > 0.9
    assert np.mean(digits[names["hits"]] == 8) > 0.9
