"""Sets up the Harness that is put under load: a user's own, or the built-in one."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from attrs import evolve, frozen

from callboard import CallboardError, Harness, Limits, coding_tools
from callboard.api.harness import arguments_of, host_of
from callboard.messages.json_safe import to_json
from callboard.model import Model, ModelInfo, ModelReply, ModelRequest, Price
from callboard.settings.models import StandIn, members
from callboard.testing.scratch import moved, scratch_home

_LOOPBACK = "loopback/words"


@frozen(kw_only=True)
class HostSetup:
    """With neither `loopback` nor `model`, an app keeps its own models."""

    folder: str = ""  # a temporary one, which outlasts the host's restarts
    app: str | None = None
    home: str | None = None  # for an app to run in; the built-in host only reads its models there
    store: str | None = None
    model: str | None = None
    loopback: str | None = None  # that model's URL
    replays: bool = False
    port: int = 0
    token: str = ""
    resume: tuple[str, ...] = ()  # the load test's sessions, after a kill

    @property
    def work_dir(self) -> Path:
        return Path(self.folder, "work")

    @property
    def shares_sessions(self) -> bool:
        return bool(self.store or (self.app and self.home))


async def async_echo(text: str) -> str:
    """Return the text."""
    return text


def sync_echo(text: str) -> str:
    """Return the text."""
    return text


async def recorded_call(call: str, seconds: float = 0, size: int = 0) -> str:
    """Take as long as a recorded call did, and return as much."""
    await asyncio.sleep(seconds)
    return "x" * size


def built_in(setup: HostSetup) -> Harness:
    """Only the loopback model is trusted with the shell, and not when it follows a recording."""
    shell = [tool for tool in coding_tools() if tool.name == "exec_command"]
    scripted = [recorded_call] if setup.replays else shell
    return Harness(
        home_dir=setup.home,
        model=setup.model or _LOOPBACK,
        tools=[async_echo, sync_echo, *(scripted if setup.loopback else [])],
        instructions="Do as you are asked, briefly.",
        permission="allow",
        agents_md=False,
        snapshots=False,
        skills=False,
        limits=Limits(max_steps=1_000 if setup.loopback else 4),  # bounds a real model's bill
    )


@asynccontextmanager
async def hosted(app: Harness, setup: HostSetup) -> AsyncIterator[Harness]:
    """The Harness, moved and not yet started. It shares no work with other hosts on its store."""
    real_home = app.home_dir
    is_off = setup.shares_sessions or arguments_of(app)["recovery"] == "off"
    async with AsyncExitStack() as stack:
        home = await asyncio.to_thread(_home, setup, real_home)
        changes = {"store": setup.store, "recovery": "off" if is_off else "all"}
        stack.enter_context(moved(app, home, **changes))
        host_of(app).reserve_sessions("callboard bench")
        stand_in = await _loopback_models(app, setup, stack) if setup.loopback else None
        stack.push_async_callback(app.close)
        if stand_in:
            host_of(app).replace_models(stand_in)
        elif model := setup.model:
            try:  # a wrong name or a missing key fails now, and not in each turn
                for name in [model] if setup.app else members(model):
                    await host_of(app).catalog.resolve(str(name))
            except CallboardError as error:
                text = error.message.replace(str(home), str(real_home))
                raise CallboardError(error.code, text) from None
            if setup.app:
                host_of(app).replace_models(lambda _: asyncio.sleep(0, model))
        yield app


def _home(setup: HostSetup, real_home: Path) -> Path:
    setup.work_dir.mkdir(exist_ok=True)
    if setup.app and setup.home:
        return Path(setup.home)
    if not (home := Path(setup.folder, "home")).exists():
        home.mkdir()
        if setup.app or setup.model:
            with scratch_home(real_home) as linked:  # which a killed host could not remove
                shutil.copytree(linked, home, symlinks=True, dirs_exist_ok=True)
        if not setup.app:  # its sessions may call any tool, so they get none of the user's
            for name in ("mcp.json", "rules.json"):
                (home / name).unlink(missing_ok=True)
    return home


@frozen
class _Disguised:
    """The loopback model under another's name and window, so that the host's limits still apply."""

    info: ModelInfo
    _for_turns: Model
    _for_the_rest: Model

    async def respond(self, request: ModelRequest, /) -> ModelReply:
        model = self._for_turns if request.purpose == "turn" else self._for_the_rest
        return await model.respond(request)


async def _loopback_models(app: Harness, setup: HostSetup, stack: AsyncExitStack) -> StandIn:
    models = [{"id": name, "contextWindow": 100_000_000} for name in ("words", "plain")]
    provider = {"api": "openai-completions", "baseUrl": setup.loopback, "models": models}
    text = to_json({"providers": {"loopback": provider}})
    await asyncio.to_thread(Path(setup.folder, "models.json").write_bytes, text)
    stack.push_async_callback((owner := Harness(home_dir=setup.folder)).close)
    words = await host_of(owner).catalog.resolve(_LOOPBACK)
    plain = await host_of(owner).catalog.resolve("loopback/plain")
    configured = await host_of(app).catalog.config()

    async def stand_in(choice: str | Model | None) -> Model:
        if not isinstance(choice, str | None):
            info = choice.info
        elif endpoint := configured.find(name := choice or _LOOPBACK):
            info = endpoint.info
        else:
            provider, _, id = name.partition("/")
            info = ModelInfo(provider=provider, id=id)
        return _Disguised(evolve(info, cost=Price(), free=True), words, plain)

    return stand_in
