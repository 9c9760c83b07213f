"""Each row gives events, and the items that they become, in the fields that the row is about."""

from typing import get_args

import msgspec
import pytest
from attrs import evolve

from callboard import Event, events
from callboard.messages import codec
from callboard.messages.errors import ErrorInfo
from callboard.messages.json_safe import from_json, to_json
from callboard.view import Item, Replay, View, items
from tests.support import ROOT

START = events.TurnStarted()
DONE = events.RequestCompleted()
RETRY = events.RequestFailed(kind="network", message="Cut.", retry_in=1.0)
INTERRUPTED = events.TurnEnded(outcome="interrupted")
CALL = events.ToolRequested(tool_use_id="c", tool_name="echo", input={"text": "a"})
RUNS = events.ToolStarted(tool_use_id="c")
RESULT = events.ToolCompleted(tool_use_id="c", output="a", stop_reason="completed")
QUESTION = events.QuestionAsked(id="c", question="Which?")
ERROR = ErrorInfo(code="limit.turn_steps", message="No more steps.")


def delta(text, snapshot=False):
    return events.TextDelta(text=text, snapshot=snapshot)


def said(text):
    return events.ModelText(text=text)


def asks(key):
    return events.ApprovalRequested(tool_use_id=key, tool_name="echo", input={})


def resolved(key, approved):
    return events.ApprovalResolved(tool_use_id=key, approved=approved)


def cancelled(reason):
    return events.ToolCancelled(tool_use_id="c", reason=reason, model_text="It did not run.")


def numbered(payloads):
    seq = 0
    for payload in payloads:
        if payload.durable:
            seq += 1
        own = seq if payload.durable else None
        yield Event(session_id="s", seq=own, ts=0, turn_id="t", payload=payload)


def fold(given, view=None):
    view = view or View()
    return [item for event in given for item in view.apply(event)]


def rows(shown, *fields):
    return [(item.type, *(getattr(item, f) for f in fields if hasattr(item, f))) for item in shown]


@pytest.fixture(scope="module")
def log():
    lines = (ROOT / "tests/fixtures/format-1-every-event.jsonl").read_bytes().splitlines()
    return [codec.decode("s", line)[1] for line in lines]


TEXTS = {
    "logged": ([said("ab")], [("block", "ab", 0)]),
    "streamed": (
        [delta("a"), delta(""), delta("b"), said("ab")],
        [("delta", "a", 0), ("delta", "b", 1), ("block", "ab", 2)],
    ),
    "last deltas missed": ([delta("a"), said("ab")], [("delta", "a", 0), ("block", "ab", 1)]),
    "first deltas missed": ([delta("b"), said("ab")], [("delta", "b", 0), ("block", "ab", 0)]),
    "joined late": ([delta("ab", True), delta("c")], [("delta", "ab", 0), ("delta", "c", 2)]),
    "joined again": (
        [delta("a"), delta("a", True), delta("abc", True)],
        [("delta", "a", 0), ("delta", "bc", 1)],
    ),
    "snapshot differs": ([delta("x"), delta("ab", True)], [("delta", "x", 0), ("delta", "ab", 0)]),
    "turn cut short": (
        [delta("a"), INTERRUPTED, delta("a", True)],
        [("delta", "a", 0), ("turn_end",), ("delta", "a", 0)],
    ),
}


@pytest.mark.parametrize(("given", "expected"), TEXTS.values(), ids=TEXTS)
def test_each_piece_of_text_says_where_it_goes(given, expected):
    assert rows(fold(numbered(given)), "text", "offset", "streamed") == expected


REPLIES = {
    "kept": ([said("a"), DONE], [("block", "text:0"), ("reply_end", ("text:0",), False)]),
    "interrupted": (
        [said("a"), events.RequestFailed(kind="cancelled")],
        [("block", "text:0"), ("reply_end", ("text:0",), False)],
    ),
    "retried": (
        [events.ModelThinking(text="Hm."), CALL, delta("a"), RETRY, delta("b"), said("b")],
        [
            ("block", "thinking:0"),
            ("call", "c"),
            ("delta", "text:1"),
            ("reply_end", ("thinking:0", "c"), True),
            ("retry",),
            ("delta", "text:3"),
            ("block", "text:3"),
        ],
    ),
    "a later one fails": (
        [said("a"), DONE, events.RequestFailed(kind="auth")],
        [("block", "text:0"), ("reply_end", ("text:0",), False), ("reply_end", (), True)],
    ),
}


@pytest.mark.parametrize(("given", "expected"), REPLIES.values(), ids=REPLIES)
def test_a_failure_voids_its_own_reply_and_no_other(given, expected):
    assert rows(fold(numbered(given)), "id", "ids", "void") == expected


CALLS = {
    "runs": ([RUNS, RESULT], "call running, call completed"),
    "screened": ([events.ToolScreened(tool_use_id="c", ruling="allow")], ""),
    "approved": (
        [asks("c"), resolved("c", True), RUNS],
        "call needs_approval, approval pending, approval approved, call running",
    ),
    "denied": (
        [asks("c"), resolved("c", False), cancelled("denied")],
        "call needs_approval, approval pending, approval denied, call cancelled",
    ),
    "expired": (
        [asks("c"), cancelled("expired")],
        "call needs_approval, approval pending, approval withdrawn, call cancelled",
    ),
    "allowed by a resume": (
        [asks("c"), RUNS],
        "call needs_approval, approval pending, approval withdrawn, call running",
    ),
    "its subagent asks": (
        [RUNS, asks("c.d"), resolved("c.d", False)],
        "call running, call needs_approval, approval pending, approval denied, call running",
    ),
    "a hook asks about no call": (
        [asks("model.1"), INTERRUPTED],
        "approval pending, approval withdrawn, turn_end",
    ),
    "answered": (
        [QUESTION, events.QuestionAnswered(id="c", answer="This."), RESULT],
        "call needs_answer, question pending, question answered, call completed",
    ),
    "not answered": (
        [QUESTION, events.QuestionAnswered(id="c", answer="")],
        "call needs_answer, question pending, question withdrawn",
    ),
}


@pytest.mark.parametrize(("given", "expected"), CALLS.values(), ids=CALLS)
def test_a_call_and_what_it_asks_go_through_their_states(given, expected):
    first, *rest = rows(fold(numbered([CALL, *given])), "state")
    assert first == ("call", "requested")
    assert ", ".join(map(" ".join, rest)) == expected


def test_a_call_is_whole_in_each_state():
    rewrite = events.ToolScreened(tool_use_id="c", input={"text": "b"})
    shown = fold(numbered([CALL, rewrite, cancelled("read-only")]))
    assert rows(shown, "state", "name", "input", "reason", "has_ended") == [
        ("call", "requested", "echo", {"text": "a"}, None, False),
        ("call", "rewritten", "echo", {"text": "b"}, None, False),
        ("call", "cancelled", "echo", {"text": "b"}, "read-only", True),
    ]


def test_a_call_from_before_the_view_began_still_has_its_output():
    given = [resolved("c", True), events.ToolDelta(tool_use_id="c", text="a"), RESULT]
    assert fold(numbered(given)) == [
        items.ToolOutput(id="c", text="a"),
        items.ToolCall(id="c", state="completed", output="a"),
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            events.PromptQueued(prompt_id="p", kind="steer", text="Hi."),
            [items.UserMessage(id="p", state="queued", text="Hi.")],
        ),
        (events.PromptQueued(prompt_id="p", kind="steer", text="It ended.", source="task"), []),
        (
            events.MessageAppended(prompt_id="p", text="It ended.\ntail", source="task"),
            [items.Notice(kind="task", text="It ended.", detail="It ended.\ntail")],
        ),
        (
            events.CommandInvoked(prompt_id="p", text="/skill:a", expansion="Long."),
            [items.UserMessage(id="p", state="delivered", text="/skill:a", source="command")],
        ),
        (
            events.TurnEnded(outcome="limit", error=ERROR),
            [
                items.Notice(kind="limit", level="warning", text=ERROR.message),
                items.TurnEnd(id="t", outcome="limit", limit=ERROR.code),
            ],
        ),
        (
            events.TurnEnded(outcome="failed", error=ERROR),
            [items.TurnEnd(id="t", outcome="failed", error=ERROR)],
        ),
        (
            events.BackgroundEnded(task_id="b", status="failed", exit_code=2),
            [items.Task(id="b", state="failed", exit_code=2)],
        ),
        (
            events.SessionCreated(format=1, work_dir="/w", instructions="Secret."),
            [items.Setting(name="work_dir", value="/w")],
        ),
    ],
)
def test_an_event_that_stands_alone(given, expected):
    assert fold(numbered([given])) == expected


def test_live_events_give_the_items_of_their_log_and_only_add_deltas():
    thinks = events.ThinkingDelta(text="Hm."), events.ModelThinking(text="Hm.")
    live = list(numbered([START, delta("x"), RETRY, *thinks, delta("a"), said("a"), CALL, DONE]))
    settled = [
        evolve(item, streamed=0) if item.type == "block" else item
        for item in fold(live)
        if item.type != "delta"
    ]
    assert settled == fold(event for event in live if event.seq)


def test_a_view_that_begins_at_the_start_or_end_of_a_turn_gives_the_same_items(log):
    whole = View()
    expected = [whole.apply(event) for event in log]
    bounds = [n for n, event in enumerate(log) if event.type in ("turn.started", "turn.ended")]
    assert len(bounds) == 6
    for start in bounds:
        view = View()
        assert [view.apply(event) for event in log[start:]] == expected[start:]


def test_items_survive_json(log):
    shown = fold(log)
    kinds = {item.type: type(item) for item in shown}
    live_only = {items.Delta, items.ToolOutput, items.StatusChange}
    others = {items.Span, items.Rendered, items.Rewound}  # not a View's, or not of format 1
    assert set(kinds.values()) == set(get_args(Item)) - live_only - others
    assert [msgspec.convert(v, kinds[v["type"]]) for v in from_json(to_json(shown))] == shown


REPLAYS = {
    "kept": ([said("a"), CALL, DONE], [("block", "a"), ("call",), ("reply_end",)]),
    "retried": (
        [said("a"), CALL, RETRY, cancelled("request-failed"), said("b"), DONE],
        [("block", "b"), ("reply_end",)],
    ),
    "a message in a failed reply": (
        [said("a"), events.PromptQueued(prompt_id="p", kind="steer", text="Also."), RETRY],
        [("user", "Also.")],
    ),
    "cut short": ([said("a"), INTERRUPTED], [("block", "a"), ("turn_end",)]),
    "still being written": ([said("a")], [("block", "a")]),
}


@pytest.mark.parametrize(("given", "expected"), REPLAYS.values(), ids=REPLAYS)
def test_a_replay_leaves_out_the_replies_that_failed(given, expected):
    replay = Replay(View())
    assert rows([*fold(numbered(given), replay), *replay.finish()], "text") == expected


def defers(key):
    return events.ToolDeferred(tool_use_id=key, tool_name="locate", input={})


SUSPENDED, RESUMED = events.ToolSuspended(tool_use_id="c"), events.ToolResumed(tool_use_id="c")
WAITS = {
    "external": (
        [defers("c"), events.ToolSubmitted(tool_use_id="c"), RESULT],
        "needs_result running completed",
    ),
    "cut and repeated": ([RUNS, SUSPENDED, RESUMED], "running suspended running"),
    "a subagent's approval outlasts its host": (
        [asks("c.a"), SUSPENDED, RESUMED, resolved("c.a", True)],
        "needs_approval needs_approval needs_approval running",
    ),
    "one of a subagent's two waits ends": (
        [defers("c.a"), asks("c.b"), resolved("c.b", True)],
        "needs_result needs_approval needs_result",
    ),
}


@pytest.mark.parametrize(("given", "states"), WAITS.values(), ids=WAITS)
def test_a_call_says_what_it_waits_for(given, states):
    shown = fold(numbered([CALL, *given]))[1:]
    assert [item.state for item in shown if item.type == "call"] == states.split()


def test_an_approval_says_who_decided_or_that_nobody_did():
    by, nobody = (
        evolve(resolved("a", False), by="desk"),
        evolve(resolved("b", False), unanswered=True),
    )
    shown = fold(numbered([asks("a"), asks("b"), by, nobody]))[2:]
    assert [(item.state, item.by) for item in shown] == [("denied", "desk"), ("withdrawn", None)]
