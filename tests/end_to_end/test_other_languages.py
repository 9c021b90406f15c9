import json
import subprocess

from tests.servers import ROOT, find_executable


def test_node_client_with_only_proto_improves_ranking(server):
    output = subprocess.check_output(
        [find_executable("node"), ROOT / "tests/node/loop.js", server.address], timeout=120
    )
    result = json.loads(output)
    assert result["before"] < 0.9 <= result["after"]
    assert (result["labels"], result["gone"]) == (15, "SESSION_NOT_FOUND")
