from itertools import count

from hypothesis import example, given, strategies as st

from callboard import events
from callboard.actors.state.turn_state import TurnState
from callboard.messages.errors import ErrorInfo
from callboard.model import ModelInfo
from tests.support import assert_paired

CODES = ["actor.crashed", "hook.denied", "model.context_overflow", "model.refused"]
TURNS = st.tuples(
    st.sampled_from(["user", "retry"]),
    st.lists(st.sampled_from(["a call", "a steer"]), max_size=3),
    st.sampled_from([None, "text", "a call"]),  # the reply that its failure cut short
    st.sampled_from(CODES),
)


def payloads_of(source, steps, cut, code, ids):
    yield events.MessageAppended(prompt_id=next(ids), text="Go. " * 500, source=source)
    for step in steps:
        if step == "a steer":
            yield events.MessageAppended(prompt_id=next(ids), text="And.")
        else:
            yield events.ToolRequested(tool_use_id=(key := next(ids)), tool_name="act", input={})
            yield events.RequestCompleted()
            yield events.ToolCompleted(tool_use_id=key, output="Done.", stop_reason="completed")
    if cut == "text":
        yield events.ModelText(text="So")
    elif cut:
        yield events.ToolRequested(tool_use_id=(key := next(ids)), tool_name="act", input={})
        yield events.ToolCancelled(tool_use_id=key, reason="resume-recovery", model_text="No.")
    yield events.TurnEnded(outcome="failed", error=ErrorInfo(code=code, message="."))


@given(st.lists(TURNS, min_size=2, max_size=4).filter(lambda turns: turns[0][0] != "retry"))
@example([("user", [], "a call", "actor.crashed"), ("retry", [], None, "hook.denied")])
def test_no_failure_retry_or_compaction_parts_a_call_from_its_result(turns):
    state, ids = TurnState(), map(str, count())
    for number, turn in enumerate(turns):
        for payload in payloads_of(*turn, ids):
            state.apply(f"turn-{number}", payload)
            assert_paired(state.transcript.messages)
            gauge = state.gauge(ModelInfo(provider="p", id="m", context_window=1), 0)
            assert_paired(state.plan(gauge, "manual").kept)
