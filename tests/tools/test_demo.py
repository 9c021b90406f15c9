import re
import subprocess

from tests.servers import RELFEED


def test_demo_feedback_raises_precision_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    result = subprocess.run([RELFEED, "demo"], capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert (result.returncode, result.stderr) == (0, "")
    rows = re.findall(r"^ +\d +(\d+) +([\d.]+)% [#.]+ +([\d.]+)%", result.stdout, re.MULTILINE)
    label_counts, baseline_precision, precision = zip(*(map(float, row) for row in rows), strict=True)
    assert label_counts == (0, 5, 10, 15, 20)
    assert precision[-1] > baseline_precision[-1] + 15
    assert precision[-1] > precision[0] + 3  # the answers help, beyond the initial ranking
    assert result.stdout.isascii()
    assert not list(tmp_path.iterdir())
