"""One sample of each request, and a host and a session on which each of them succeeds."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime

import aiohttp
import msgspec
from attrs import evolve

from callboard import Agent, ask_user, coding_tools, events, external_tool, tool
from callboard.messages import requests as r
from callboard.messages.values import Image
from callboard.model import ModelError, ToolCall
from callboard.server import start_server
from callboard.testing import ScriptedModel, call
from tests.support import echo, picture, until
from tests.support.api import Api
from tests.support.repositories import start_repository

QUEUED = events.PromptQueued(
    prompt_id="queued",
    kind="steer",
    text="/skill:café",
    images=(Image(id="0" * 64, media_type="image/png"),),
    source="command",
    expansion="Make coffee.",
    output_schema={"type": "integer"},
)
SAMPLES = [
    r.SetAgent(agent="other"),
    r.ReleaseSession(),
    r.SubmitResult(tool_use_id="call", output="42", failed=True),
    r.AddSchedule(
        text="Later.", at=datetime(2100, 1, 1, tzinfo=UTC), tz="Europe/Paris", schedule_id="daily"
    ),
    r.RewindSession(turn_id="turn_1", files=True, rewind_id="undo-1"),
    r.PreviewRewind(turn_id="turn_1"),
    r.ListSchedules(),
    r.CancelSchedule(schedule_id="daily"),
    r.Health(),
    r.ListModels(),
    r.ListAgents(),
    r.GetDefaultModel(agent="other"),
    r.CountSessions(metadata='{"team": "a"}'),
    r.GetDailyUsage(key="team", metadata='{"team": "a"}', since=1.5, until=4e9),
    r.GetStats(),
    r.RefreshAuth(),
    r.Watch(types=("turn.ended", "text.delta"), metadata='{"team": "a"}'),
    r.ListSessions(
        limit=5,
        before="Health",
        metadata='{"team": "a"}',
        state="idle",
        query="a",
        agent="other",
        parent="Health",
        order="updated",
        children=False,
    ),
    r.CreateSession(
        id="new",
        work_dir=".",
        model="scripted/model",
        metadata={"team": "a"},
        exist_ok=True,
        worktree=True,
        agent="other",
        history=({"role": "user", "content": "Earlier."},),
    ),
    r.DeleteSessions(metadata={"team": "b"}, older_than=60),
    r.GetUsage(metadata='{"team": "a"}', since=1.5, until=4e9),
    r.GetStatus(),
    r.DeleteSession(),
    r.ResumeSession(continue_turn=True, agent="other"),
    r.CloseSession(),
    r.StopSession(),
    r.ForkSession(at=1, id="fork"),
    r.SetModel(model="scripted/model"),
    r.SetName(name="Café"),
    r.ReadEvents(after=1, limit=2, live=True),
    r.SendPrompt(
        text="Look.",
        mode="steer",
        prompt_id="a",
        request_id="b",
        images=(picture(),),
        files=(b"Notes.",),
        file_names=("notes.txt",),
    ),
    r.GetOutcome(prompt_id="first", wait=1.5),
    r.Interrupt(prompt_id="first"),
    r.Abort(),
    r.ClearQueue(),
    r.Compact(instructions="Keep the names."),
    r.Retry(prompt_id="again"),
    r.ListCommands(),
    r.RunCommand(text="/name Café"),
    r.ResolveApproval(tool_use_id="echo", approved=True, feedback="Fine.", by="ops", always=True),
    r.AnswerQuestion(question_id="question", answer="That one."),
    r.ListTasks(active_only=True),
    r.ReadOutput(task_id="unknown", offset=1, limit=3),
    r.StopTask(task_id="unknown", reason="the test"),
    r.QueuePrompt(queued=QUEUED, by_text=True),
    r.Say(text="Hello."),
    r.Restrict(),
    r.SetClientTools(tools=({"name": "locate", "description": "", "parameters": {}},)),
    r.ShutDown(),  # the last, since it stops the server
]

_CALLS = {
    "fail": ModelError("auth", "No key."),
    "approve": ToolCall(id="echo", name="echo", arguments='{"text": "hi"}'),
    "answer": ToolCall(id="question", name="ask_user", arguments='{"question": "Which?"}'),
    "defer": ToolCall(id="call", name="fetch", arguments="{}"),
    "start": call("exec_command", cmd="echo hello; sleep 60", yield_time_ms=50),
}


def host_options():
    """The model makes the call that a prompt names, and otherwise says "7"."""
    model = ScriptedModel(default=lambda request: _CALLS.get(request.messages[-1].text, "7"))
    [exec_command] = (each for each in coding_tools() if each.name == "exec_command")
    tools = [
        tool(echo, needs_approval=True),
        ask_user,
        exec_command,
        external_tool("fetch", "Fetch.", {}),
    ]
    return {"model": model, "tools": tools, "permission": "ask", "agents": [Agent("other")]}


async def prepared(harness, work, request):
    """Make a session, named after the request, that it can act on. Return both."""
    has_task = hasattr(request, "task_id") or isinstance(request, r.ListTasks)
    session = await harness.create_session(
        id=type(request).__name__, work_dir=work, permission="allow" if has_task else None
    )
    await session.run("Something to summarise. " * 20, prompt_id="first")
    if has_task:
        await session.run("start")
        [task] = await session.list_background_tasks()
        if hasattr(request, "task_id"):
            request = evolve(request, task_id=task.id)
    elif isinstance(request, r.ResolveApproval | r.Interrupt | r.Abort):
        async with session.stream("approve") as turn:
            await until(turn, "approval.requested")
    elif isinstance(request, r.AnswerQuestion):
        async with session.stream("answer") as turn:
            await until(turn, "question.asked")
    elif isinstance(request, r.CreateSession):
        start_repository(work)
    elif isinstance(request, r.RewindSession | r.PreviewRewind):
        request = evolve(request, turn_id=(await session.outcome("first")).turn_id)
    elif isinstance(request, r.Retry):
        await (await session.prompt("fail")).outcome()
    elif isinstance(request, r.SubmitResult):
        async with session.stream("defer") as turn:
            await until(turn, "tool.deferred")
    return session, request


@asynccontextmanager
async def serving(harness, work):
    server = await start_server(harness, work_roots=[work])
    async with server, aiohttp.ClientSession() as http:
        yield Api(http, server.address, server.token)


async def over_http(api, request, session_id):
    """Send a request as its route says, without Callboard's client. Raises unless it succeeds."""
    fields = msgspec.to_builtins(request)
    path = request.path().format(session_id=session_id, **fields)
    fields = {name: value for name, value in fields.items() if name not in request.path_names()}
    if request.route.has_body:
        options = {"json": fields}
    else:
        options = {"params": {name: _in_query(value) for name, value in fields.items()}}
    if isinstance(request, r.Watch):
        options["headers"] = {"Accept": "text/event-stream"}
    async with api.request(request.route.method, path, **options) as response:
        assert response.status == 200, f"{type(request).__name__}: {await response.text()}"
        if isinstance(request, r.Watch):
            return None
        data = (await response.json())["data"]
    if request.result() is type(None):
        assert data == {"ok": True}
        return None
    return data if isinstance(request, r.ReadEvents) else msgspec.convert(data, request.result())


def _in_query(value):
    return str(value).lower() if isinstance(value, bool) else value
