import json

import pytest

from callboard.model import ModelError
from callboard.providers.protocols.openai_chat_reader import ChatReader
from tests.support.model_server import chunk

CALL = {"id": "a", "function": {"name": "echo", "arguments": '{"a":1}'}}


@pytest.mark.parametrize("before", [chunk(content="a"), chunk(reasoning_content="hm")])
@pytest.mark.parametrize(
    "event",
    [
        chunk(content="b"),
        chunk(content=""),
        chunk(content="b", role="assistant", reasoning_content=None),
        chunk(content="b", reasoning_content="hm"),
        chunk(content="b", tool_calls=[CALL]),
        chunk(content=[{"type": "text", "text": "b"}]),
        chunk("length", content="b"),
        chunk(content="b") | {"usage": {"completion_tokens": 4}},
    ],
)
def test_the_quick_decoder_reads_what_the_general_one_does(before, event):
    quick, general = ChatReader(needs_reason=False), ChatReader(needs_reason=False)
    found, expected = [], []
    for each in (before, event):
        assert quick.read_json(json.dumps(each).encode(), found) == general.read(each, expected)
        assert found == expected
    assert quick.finish(found, saw_done=True) == general.finish(expected, saw_done=True)


def test_an_error_beside_text_is_raised():
    event = chunk(content="b") | {"error": {"message": "Overloaded"}}
    with pytest.raises(ModelError, match="Overloaded"):
        ChatReader().read_json(json.dumps(event).encode(), [])
