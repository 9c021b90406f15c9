import re

from tests.client.helpers import run_python
from tests.doc_examples import extract_code_blocks


def test_reranking_page_examples_improve_on_the_engine(server):
    output = run_python("\n".join(extract_code_blocks("docs/reranking.md", "python", server)))
    precisions = {name: float(value) for name, value in re.findall(r"(.+): (\S+) of the top", output)}
    assert precisions["engine"] < precisions["clicks"]
    assert precisions["engine"] < precisions["judge"] == precisions["async judge"]
