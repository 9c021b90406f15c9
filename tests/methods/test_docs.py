"""docs/methods.md agrees with the code."""

import pkgutil
import re
from dataclasses import fields

import relfeed
from relfeed_service.methods.parameters import Parameters
from relfeed_service.methods.registry import PRESETS, RANKERS, SELECTORS
from tests.doc_examples import extract_code_blocks
from tests.servers import ROOT

PAGE = (ROOT / "docs/methods.md").read_text()


def get_section(title):
    return PAGE.split(f"\n## {title}\n")[1].split("\n#")[0]


def test_methods_page_example_runs(server, capsys):
    names = {}
    for block in extract_code_blocks("docs/methods.md", "python", server):
        exec(block, names)
    with names["client"] as client:
        images, questions = names["images"], names["questions"]
        method = relfeed.Method("claprid", **questions.parameters)
        assert client.create_session(images, query=images[8], method=method).select_informative() == questions
    *_, fallback_reason, worst_case = capsys.readouterr().out.splitlines()
    assert f"# {fallback_reason}\n" in PAGE
    assert worst_case.startswith("WorstCase(")


def test_methods_page_lists_every_method_and_parameter():
    assert {*PRESETS, *RANKERS, *SELECTORS} <= set(re.findall(r"`(\w+)`", get_section("Which to choose")))
    listed = re.findall(r"^\| `(\w+)` \|", get_section("Parameters"), re.M)
    assert sorted(listed) == sorted(field.name for field in fields(Parameters))


def test_methods_page_names_only_existing_functions():
    rows = get_section("From equation to function").split("\n|", 1)[1]
    names = re.findall(r"`([\w.]+)`", rows)
    assert names
    assert all(callable(pkgutil.resolve_name(f"relfeed_service.methods.{name}")) for name in names)
