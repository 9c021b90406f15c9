import pytest

from tests.faults.scenarios import SCENARIOS
from tests.faults.trial import run_trial


@pytest.mark.parametrize("scenario_name", SCENARIOS)
def test_trial_loses_doubles_and_invents_no_write(tmp_path, scenario_name):
    result = run_trial(tmp_path, scenario_name, seed=1, writes_between_faults=250)
    assert result.violations == []
    assert result.acknowledged_count >= 1000
    assert result.dropped_reply_count > 0
    assert result.failed_call_count > 0
