from hypothesis import given, strategies as st

from callboard import events
from callboard.actors.state.transcript import Transcript
from callboard.model import AssistantMessage, Text, ToolMessage
from tests.support import assert_paired

IDS = st.sampled_from("abcdefgh")
TEXTS = st.sampled_from(["", " ", "text"])
PAYLOADS = st.one_of(
    st.builds(events.MessageAppended, prompt_id=IDS, text=st.just("prompt")),
    st.builds(events.ModelText, text=TEXTS),
    st.builds(events.ModelThinking, text=TEXTS),
    st.builds(events.ToolRequested, tool_use_id=IDS, tool_name=TEXTS, input=st.just({})),
    st.builds(events.ToolStarted, tool_use_id=IDS),
    st.builds(events.ToolCompleted, tool_use_id=IDS, output=TEXTS, stop_reason=st.just("failed")),
    st.builds(events.ToolCancelled, tool_use_id=IDS, reason=TEXTS, model_text=TEXTS),
    st.builds(events.RequestFailed, kind=st.sampled_from(["cancelled", "server"])),
    st.just(events.RequestCompleted()),
    st.just(events.TurnEnded(outcome="done")),
)


@given(st.lists(PAYLOADS, min_size=10, max_size=40))
def test_no_sequence_of_events_parts_a_call_from_its_result(payloads):
    transcript, requested = Transcript(), set()
    for payload in payloads:
        if isinstance(payload, events.ToolRequested):
            if payload.tool_use_id in requested:
                continue  # the kernel never repeats an id
            requested.add(payload.tool_use_id)
        transcript.apply(payload)
    assert_paired(transcript.messages)
    for message in transcript.messages:
        answered = message.results if isinstance(message, ToolMessage) else ()
        assert all(result.text.strip() for result in answered)
        blocks = message.blocks if isinstance(message, AssistantMessage) else ()
        assert all(block.text.strip() for block in blocks if isinstance(block, Text))
