"""A turn's spans, and what a view makes of live output and of work that outlasts its call."""

from attrs import evolve

from callboard import Usage, events
from callboard.client.session import _without_repeats
from callboard.view import Timeline
from tests.runtime.view.test_view import (
    CALL,
    RESULT,
    RETRY,
    RUNS,
    START,
    asks,
    cancelled,
    fold,
    numbered,
    resolved,
    rows,
)


def test_a_turn_is_split_into_what_took_its_time():
    reply = events.RequestCompleted(model="p/m", usage=Usage(input_tokens=7), cost=0.5)
    child = events.SubagentStarted(tool_use_id="c", session_id="sub")
    given = {
        10: START, 12: RETRY, 14: CALL, 15: reply, 16: asks("c"), 20: resolved("c", True), 21: RUNS,
        22: child, 23: events.SubagentSpent(session_id="sub", cost=2),
        30: cancelled("resume-recovery"), 33: reply, 34: events.TurnEnded(outcome="done", cost=3),
    }  # fmt: skip
    timed = (evolve(e, ts=ts) for e, ts in zip(numbered(given.values()), given, strict=True))
    spans = {span.id: span for span in fold(timed, Timeline())}.values()
    assert [row[1:] for row in rows(spans, "kind", "label", "start", "end", "outcome", "cost")] == [
        ("turn", "", 10, 34, "done", 3),
        ("model", "Model", 10, 12, "failed", 0),
        ("retry", "network", 12, 13, "done", 0),
        ("model", "p/m", 13, 15, "done", 0.5),
        ("wait", "Approval", 16, 20, "done", 0),
        ("tool", "echo", 21, 30, "cut", 2),
        ("model", "p/m", 30, 33, "done", 0.5),
    ]


async def test_output_is_not_repeated_to_a_view_or_a_client_that_subscribes_again():
    def output(text, offset=0, snapshot=True):
        return events.ToolDelta(tool_use_id="c", text=text, offset=offset, snapshot=snapshot)

    async def received():
        for event in numbered(given):
            yield event

    given = [output("ab"), output("c", 2, False), output("abc"), output("bcde", 1), output("z", 9)]
    given += [events.ToolSuspended(tool_use_id="c"), output("again")]
    expected = [("ab", True), ("c", False), ("de", False), ("z", False), ("again", True)]
    given += [events.ToolStarted(tool_use_id="c"), output("rerun")]  # after a crash
    expected += [("rerun", True)]
    assert [(i.text, i.snapshot) for i in fold(numbered(given)) if i.type == "output"] == expected
    passed = [e.payload async for e in _without_repeats(received()) if e.type == "tool.delta"]
    assert [(delta.text, delta.snapshot) for delta in passed] == expected


def test_only_a_commands_own_last_line_names_its_task():
    def task_of(name, output):
        given = [evolve(CALL, tool_name=name), evolve(RESULT, output=output)]
        return fold(numbered(given))[-1].task_id

    goes_on = "process running with process_id proc-0a"
    assert task_of("exec_command", f"out\n{goes_on}") == "proc-0a"
    assert task_of("exec_command", f"{goes_on}\nprocess exited with code 0") is None
    assert task_of("read", goes_on) is None
