"""The examples in the README and the API page run as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.doc_examples import extract_code_blocks
from tests.servers import ROOT, Server, find_executable

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def run_command(*command, **options):
    return subprocess.check_output(command, text=True, timeout=300, **options)


def test_readme_example_ranks_eights_first():
    (loop,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert run_command(sys.executable, "-c", loop).strip("[]\n").split() == ["8"] * 20


def test_api_page_python_examples_run(tmp_path):
    with Server(tmp_path) as server:
        script = "\n".join(extract_code_blocks("docs/api.md", "python", server))
        assert "SESSION_NOT_FOUND" in run_command(sys.executable, "-c", script, cwd=tmp_path)


def test_api_page_grpcurl_example_runs(server):
    (script,) = extract_code_blocks("docs/api.md", "sh", server)
    path = f"{Path(find_executable('grpcurl')).parent}{os.pathsep}{os.environ['PATH']}"
    output = run_command("bash", "-eo", "pipefail", "-c", script, env=os.environ | {"PATH": path})
    assert '"label_count": "2"' in output
    assert '"ranking"' in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
