"""The model, tools and processes. They are slow, fail and ignore cancellation at random."""

import asyncio
import json
import signal
import zlib
from contextlib import suppress
from contextvars import ContextVar

from callboard import Agent, Usage, ask_user, coding_tools, external_tool, handoff, subagent, tool
from callboard.actors.turn.model_call import respond
from callboard.hooks import Allow, Ask, Deny, Hook
from callboard.model import ModelError, ModelInfo, ModelReply, TextDelta, ThinkingDelta, ToolCall
from callboard.tools.context import CallContext
from tests.simulation.scheduler import latency

LATE = 666  # marks all that the model sends after it was cancelled
PERIOD = 4  # seconds between the times of CRON
CRON = f"*/{PERIOD} * * * * *"
RESET = "desk"  # the agent to which callers pass a session, and models never do
DEPLOYED_LATER = ("risk", "retry", "fetch", "fetch_soon", "aside")  # the tools that some hosts lack
lives = {}  # by their Harness's threads
_asker = ContextVar("asker")  # the session that a request is from, which a model is not told


async def respond_for_session(model, request, setup):
    _asker.set(setup.session_id)
    return await respond(model, request, setup)


def _life_and_session(context):
    return lives[context.workspace.threads], context.workspace.output_dir.parent.name


class Mishap(Exception):
    """A tool's own fault."""


class Model:
    def __init__(self, life, number):
        self.info = ModelInfo(provider=f"p{number}", id="m", context_window=life.world.window)
        self._life = life
        self._rng = life.rng

    async def respond(self, request):
        self._life.referee.requested(request, _asker.get())
        if not self._life.world.calm and self._rng.random() < 0.02:
            await asyncio.Event().wait()
        try:
            return await self._reply(request)
        except asyncio.CancelledError:
            if self._rng.random() < 0.6:
                raise
        await asyncio.sleep(latency(self._rng) / 2)
        request.emit([TextDelta(text=f"late-{LATE} ")])
        return ModelReply(usage=Usage(output_tokens=LATE))

    async def _reply(self, request):
        rng, calm = self._rng, self._life.world.calm
        parts = [ThinkingDelta(text="hm"), TextDelta(text="so "), TextDelta(text="word " * 40)]
        parts = parts[rng.randrange(3) :]
        if request.purpose == "turn" and not calm:
            parts += [self._call(request) for _ in range(rng.choice((0, 0, 1, 1, 2, 3)))]
        for part in parts:
            await asyncio.sleep(latency(rng))
            if not calm and rng.random() < 0.04:
                kind = rng.choice(("server", "server", "context_overflow", "auth", "refused"))
                raise ModelError(kind, "simulated")
            request.emit([part])
        await asyncio.sleep(latency(rng))
        stop_reason = "tool_use" if isinstance(parts[-1], ToolCall) else "end"
        return ModelReply(stop_reason=stop_reason, usage=Usage(output_tokens=1))

    def _call(self, request):
        rng, world = self._rng, self._life.world
        token, offered = world.name("call"), {spec.name for spec in request.tools}
        command = {"cmd": token, "yield_time_ms": 300, "notify_on_exit": rng.random() < 0.5}
        process = {"process_id": rng.choice(["none", *(p.id for p in self._life.processes)])}
        calls = [
            *[("act", {"token": token})] * 3,
            *[("exec_command", command)] * 3,
            ("ask_user", {"question": token}),
            ("input_command", {**process, "yield_time_ms": 300}),
            ("kill_command", process),
            *[("subagent", {"prompt": token})] * world.delegation,
        ]
        child = rng.choice(sorted(world.referee.book(_asker.get()).assigned.ever) or ["none"])
        special = {
            "exec_command": {**command, "yield_time_ms": 3_000},
            "aside": {"prompt": token},
            "message_subagent": {"id": child, "text": token},
            "stop_subagent": {"id": child},
        }
        for name, weight in world.appetites.items():
            arguments = special.get(name) or {
                "reason" if name.startswith("handoff") else "token": token
            }
            calls += [(name, arguments)] * weight * (name in offered)
        name, arguments = rng.choice(calls)
        return ToolCall(name=name, arguments=json.dumps(arguments), id=rng.choice(("", "same")))


async def act(context: CallContext, token: str) -> str:
    """Have an effect."""
    life, session_id = _life_and_session(context)
    life.referee.ran(session_id, token)
    return await _work(life, context, token)


async def retry(context: CallContext, token: str) -> str:
    """Have an effect that is safe to repeat."""
    life, session_id = _life_and_session(context)
    life.referee.ran(session_id, token, context.idempotency_key)
    return await _work(life, context, token)


async def poison(context: CallContext, token: str) -> str:
    """Kill the host."""
    life, session_id = _life_and_session(context)
    if not life.world.calm and life in life.world.hosts:
        life.referee.ran(session_id, token, context.idempotency_key)
        life.world.die_now()
    return token


async def _work(life, context, token):
    context.progress("working")
    try:
        await asyncio.sleep(latency(life.rng) * 3)
    except asyncio.CancelledError:
        if life.rng.random() < 0.7:
            raise
        await asyncio.sleep(life.rng.choice((0.1, 5)))
    if life.rng.random() < 0.1:
        raise Mishap(token)
    return f"{token} " * 30


SCHEMA = {"properties": {"token": {"type": "string"}}}
TOOLS = [
    tool(act),
    tool(act, name="risk", needs_approval=True),
    tool(retry, idempotent=True),
    tool(poison, idempotent=True),
    external_tool("fetch", "Fetch.", SCHEMA),
    external_tool("fetch_soon", "Fetch.", SCHEMA, timeout=2),
    tool(ask_user),
    subagent(),
    subagent(name="aside", background=True),
    *(each for each in coding_tools() if each.name.endswith("_command")),
]
HANDOFFS = [handoff(name) for name in ("front", "guarded", "wide")]


def agents(life, tools):
    """A session begins with "front", which has the Harness's permission."""

    async def guard(call):
        for token in call.input.values():
            life.world.referee.guarded(token)

    tools = [*tools, *HANDOFFS]
    return [
        Agent("front", tools=tools),
        Agent("guarded", tools=tools, permission="ask", hooks=[Hook(before_tool=guard)]),
        Agent("wide", tools=tools, permission="allow"),
        Agent(RESET, tools=tools, permission="allow"),
    ]


def steady_decision(call):
    about = repr(call.messages[-1].text) if hasattr(call, "messages") else call.call_id
    choices = (*[None] * 9, Allow(), Ask(), Deny())
    return choices[zlib.crc32(f"{type(call).__name__} {about}".encode()) % len(choices)]


def hook(life):
    async def decide(call):
        await asyncio.sleep(latency(life.rng))
        if life.world.has_steady_hook:
            return steady_decision(call)
        return None if life.world.calm else life.rng.choice((*[None] * 9, Allow(), Ask(), Deny()))

    return Hook(before_model=decide, before_tool=decide, after_tool=decide)


class Launcher:
    def __init__(self, output_dir, threads, watchdog, confinement):
        self._life, self._session_id = lives[threads], output_dir.parent.name
        self._is_rivals = threads is not self._life.harness._host.threads

    def launch(self, process_id, command):
        self._life.referee.ran(self._session_id, command.line)
        process = Process(process_id, self._session_id, self._life)
        if not self._is_rivals:
            self._life.processes.append(process)
        return process


class Process:
    def __init__(self, process_id, session_id, life):
        self.id, self.session_id = process_id, session_id
        self.running = True
        self._rng = life.rng
        self._signalled = asyncio.Event()

    async def run(self, on_output):
        with suppress(TimeoutError):
            async with asyncio.timeout(self._rng.choice((0.01, 0.3, 0.3, 2, None))):
                on_output("started\n")
                await self._signalled.wait()
        on_output("ended\n")
        self.running = False
        return -signal.SIGKILL if self._signalled.is_set() else 0

    def signal(self, number):
        if number == signal.SIGKILL or self._rng.random() < 0.7:
            self._signalled.set()

    def close(self):
        self.running = False
