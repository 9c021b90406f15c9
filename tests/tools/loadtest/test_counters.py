from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relfeed_service.tools.loadtest.counters import compute_quantile_ms, get_latency_bucket


@given(st.lists(st.floats(1e-3, 1e3), min_size=1), st.sampled_from([0.5, 0.9, 0.99, 0.999, 1.0]))
def test_quantile_any_latencies_is_within_half_percent(latencies, fraction):
    expected = 1000 * np.quantile(latencies, fraction, method="inverted_cdf")
    assert compute_quantile_ms(Counter(map(get_latency_bucket, latencies)), fraction) == pytest.approx(
        expected, rel=0.006
    )


def test_quantile_without_calls_is_none():
    assert compute_quantile_ms(Counter(), 0.5) is None
