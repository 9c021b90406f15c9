import io
import stat

import numpy as np
import pytest

import relfeed
from relfeed import _export_file
from tests.client.helpers import observe_calls
from tests.servers import ROOT
from tests.session_helpers import get_session_snapshot, make_clustered_vectors

FORMAT_1_EXPORT = ROOT / "tests/stored/format-1/exported"


@pytest.fixture
def export_path(client, tmp_path):
    session = client.create_session(np.eye(3), ["a", "b", "c"], query=[1, 1, 0], feedback={"a": 1, "b": 0})
    session.export(tmp_path / "export")
    session.delete()
    return tmp_path / "export"


def test_import_with_any_bit_flip_or_truncation_sends_nothing(client, export_path):
    content, calls = export_path.read_bytes(), []
    observe_calls(client, calls.append)
    value = int.from_bytes(content)
    variants = [(value ^ 1 << bit).to_bytes(len(content)) for bit in range(8 * len(content))]
    variants += [content[:length] for length in range(len(content))] + [content + b"\0"]
    for variant in variants:
        export_path.write_bytes(variant)
        with pytest.raises(relfeed.InvalidArgument):
            client.import_session(export_path)
    assert not calls
    export_path.write_bytes(content)
    assert client.import_session(export_path).feedback() == {"a": 1, "b": 0}


def test_import_of_later_format_names_the_format(client, export_path):
    export_path.write_bytes(export_path.read_bytes().replace(b"session 2", b"session 13"))
    with pytest.raises(relfeed.InvalidArgument, match=r"format 13.*Upgrade") as failure:
        client.import_session(export_path)
    assert failure.value.reason == "NEWER_FORMAT"


def test_import_of_format_1_succeeds(memory_client):
    assert FORMAT_1_EXPORT.read_bytes().startswith(b"relfeed session 1\n")
    assert memory_client.import_session(FORMAT_1_EXPORT).feedback()


def test_export_is_private_and_leaves_no_other_file(export_path):
    assert stat.S_IMODE(export_path.stat().st_mode) == 0o600
    assert list(export_path.parent.iterdir()) == [export_path]


def test_export_that_fails_keeps_the_previous_file(client, export_path):
    content = export_path.read_bytes()
    with pytest.raises(relfeed.NotFound):
        client.session("0" * 32).export(export_path)
    assert [path.read_bytes() for path in export_path.parent.iterdir()] == [content]


def test_parse_stream_with_wrong_checksum_withholds_the_last_message(export_path):
    messages = list(_export_file.read_messages(export_path))
    content = b"".join(_export_file.serialize_messages(messages))
    assert content == export_path.read_bytes()
    parsed = []
    with pytest.raises(relfeed.InvalidArgument, match="body is truncated or corrupt"):
        parsed.extend(_export_file.parse_stream(io.BytesIO(content[:-32] + bytes(32)), "body"))
    assert parsed == messages[:-1]


def test_export_and_import_keep_scores_weights_and_history(any_client, tmp_path):
    vectors = make_clustered_vectors(600, 512)  # more than one message
    session = any_client.create_session({"text": vectors}, scores=vectors[:, 0])
    session.submit_feedback([1, 2], [3], weight={2: 0.5}, reviewer="reviewer-1")
    session.submit_feedback(irrelevant=[1], reviewer="reviewer-2")
    expected = get_session_snapshot(session), session.list_feedback_events()
    session.export(tmp_path / "export")
    session.delete()
    restored = any_client.import_session(tmp_path / "export", request_id="1")
    assert any_client.import_session(tmp_path / "export", request_id="1").id == restored.id == session.id
    assert (get_session_snapshot(restored), restored.list_feedback_events()) == expected
