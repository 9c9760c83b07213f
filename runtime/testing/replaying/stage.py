"""Plays steps in a real session. It stands where tracing would, inside the session's hooks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from attrs import Factory, define, evolve

from callboard.actors.ports import Model, Setup
from callboard.actors.session.messages import Purpose
from callboard.actors.state.waits import id_of, owner_of, with_id
from callboard.api.session import opened
from callboard.hooks import BeforeModel, Hook
from callboard.host.config import SessionConfig
from callboard.host.open_session import OpenSession
from callboard.host.port import HostPort
from callboard.messages import commands, events, requests
from callboard.messages.conversation import ModelReply, ModelRequest, Price
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.messages.values import ToolResult
from callboard.testing.replaying import facts, live
from callboard.testing.replaying.facts import ASKS_THE_MODEL, HEAD, Fact
from callboard.testing.replaying.moves import Move
from callboard.testing.replaying.stand_ins import LoggedModel, OneLog
from callboard.testing.replaying.steps import Step, parts_of, said_in
from callboard.tools.external import ExternalTool
from callboard.tools.toolbox import RunTool

_News = Event | Fact | asyncio.Event | None  # a request waits for its Event; None ends the log
_HURRIES = 8
_OF_A_REQUEST = ("approval.requested", "model.request-")


@define
class Played:
    """What today's code did with a step, for as long as that agreed with the log."""

    step: Step
    matched: dict[str, int] = Factory(dict)  # how many of the logged facts, by whose they are
    differing: dict[str, Fact] = Factory(dict)  # the fact that came in place of the next one
    live_calls: Fact | None = None  # what a live model asked for

    def is_open(self, key: str) -> bool:
        return key not in self.differing and self.matched.get(key, 0) < len(self.step.facts[key])

    def has_run(self, key: str) -> bool:
        """Whether all agreed up to this call's start."""
        agreed = self.step.facts[key][: self.matched.get(key, 0)]
        return any(fact.type == "tool.started" for fact in agreed)

    def expected(self, key: str) -> Fact:
        return self.step.facts[key][self.matched.get(key, 0)]

    def add(self, key: str, fact: Fact) -> Fact | None:
        """Return the logged fact, if this one is the same."""
        if key not in self.step.facts or not self.is_open(key):
            return None
        if (logged := self.expected(key)) != fact:
            self.differing[key] = fact
            return None
        self.matched[key] = self.matched.get(key, 0) + 1
        return logged

    def end(self, fact: Fact) -> None:
        """Today's session will do no more of this step."""
        for key in [HEAD] if self.is_open(HEAD) else self.step.facts:
            self.add(key, fact)

    @property
    def awaits_a_request(self) -> bool:
        return self.is_open(HEAD) and self.expected(HEAD).kind.startswith(_OF_A_REQUEST)

    @property
    def is_over(self) -> bool:
        stopped = self.differing.get(HEAD)
        if stopped and not stopped.kind == self.expected(HEAD).kind == "model.request-completed":
            return True
        return not any(map(self.is_open, self.step.facts))


class Stage:
    def __init__(self, *, live_tools: bool, live_model: bool) -> None:
        self.store, self.hook = OneLog(), Hook(before_model=self._before_model)
        self.model = LoggedModel(lambda: self._played.step.reply)
        self.session: OpenSession | None = None
        self.config: SessionConfig
        self.move: Move | None = None
        self._live_tools, self._live_model = live_tools, live_model
        self._played: Played
        self._news = asyncio.Queue[_News]()
        self._failure: CallboardError | None = None

    async def play(self, step: Step, host: HostPort, load: Callable[[], SessionConfig]) -> Played:
        """`load` readies the store and gives the settings, if the step needs a new session."""
        self._played = played = Played(step)
        if not (step.follows and await self._goes_on(step)):
            await self.close()
            self._news = asyncio.Queue()
            self.store.on_event = self._news.put_nowait
            self.session = await host.resume(load(), Purpose.CONTINUE)
            self.config = await self.session.config()
            if self.config.refusal:
                raise self.config.refusal
        await self._watch(played)
        if self._failure:
            raise self._failure
        return played

    async def _goes_on(self, step: Step) -> bool:
        if self.session and (prompt := step.prompt):
            queued = events.PromptQueued(
                prompt_id=prompt.prompt_id,
                kind="follow_up",
                text=prompt.text,
                images=prompt.images,
                documents=prompt.documents,
                source=prompt.source,
                output_schema=prompt.output_schema,
            )
            try:
                await self.session.send(requests.QueuePrompt(queued=queued, by_text=False))
            except CallboardError:
                return False
        return self.session is not None

    async def close(self) -> None:
        session, self.session = self.session, None
        if session:
            await session.close_here()

    async def _watch(self, played: Played) -> None:
        assert self.session
        blocks: list[events.Payload] = []
        due: list[tuple[Event, str]] = []  # logged answers, each with the id of today's wait
        while not (played.is_over or self._failure):
            if self._news.empty():
                for answer, wait_id in sorted(due, key=lambda each: each[0].seq or 0):
                    await self._answer(with_id(answer.payload, wait_id))
                due.clear()
                await self._hurry(self.session)
            match news := await self._news.get():
                case None:
                    played.end(Fact("session.closed"))
                case asyncio.Event() if played.awaits_a_request:
                    news.set()
                case asyncio.Event():
                    played.end(Fact(ASKS_THE_MODEL))
                case Fact():
                    played.add(HEAD, news)
                case Event():
                    blocks.append(news.payload)
                    due += await self._compare(played, news, blocks)
            self._news.task_done()

    async def _hurry(self, session: OpenSession) -> None:
        """A session puts off each write that nobody waits for, so wait for the next few."""
        with suppress(CallboardError):
            for _ in range(_HURRIES):
                if self._news.empty():
                    await session.last_seq()

    async def _compare(
        self, played: Played, event: Event, blocks: list[events.Payload]
    ) -> list[tuple[Event, str]]:
        payload, step = event.payload, played.step
        found = facts.fact_in(event, said_in(blocks))
        if isinstance(payload, events.TurnEnded) and payload.outcome != "done":
            played.end(found[1] if found else Fact(f"turn.ended as {payload.outcome}"))
        elif found and (logged := played.add(*found)):
            if (wait := facts.wait_in(logged)) and wait in step.answers:
                return [(step.answers[wait], id_of(payload))]
        elif not found and isinstance(payload, events.QuestionAsked):  # a live MCP server's
            for key, kind in step.answers:
                if kind == "question" and owner_of(key) == owner_of(payload.id):
                    return [(step.answers.pop((key, kind)), payload.id)]
            await self._answer(events.QuestionAnswered(id=payload.id, answer="", unanswered=True))
        return []

    async def _answer(self, answer: events.Answered) -> None:
        assert self.session
        ask = self.session.address.ask
        try:
            if answer.unanswered:
                await ask(commands.CloseWait, id_of(answer))
            else:
                await ask(commands.AnswerWait, answer)
        except CallboardError:  # an `always` has let its call run, or today suggests no rule
            if isinstance(answer, events.ApprovalResolved) and answer.always:
                await self._answer(evolve(answer, always=False))

    async def _before_model(self, call: BeforeModel) -> None:
        """Holds each request until its step is played, so the app's hooks see no other."""
        news, may_go = self._news, asyncio.Event()
        await opened(call.session).last_seq()
        news.put_nowait(may_go)
        await may_go.wait()

    # As the session's tracing

    def for_session(self, session_id: str) -> Self:
        return self

    def turn(self, turn_id: str) -> Callable[[object], None]:
        return lambda _: None

    async def respond(self, model: Model, request: ModelRequest, setup: Setup) -> ModelReply:
        played, reply = self._played, self._played.step.reply
        if reply is None:
            self._news.put_nowait(Fact(ASKS_THE_MODEL))
            return await asyncio.Future()
        if self._live_model:
            try:
                played.live_calls = await live.calls_asked_for(self.config, request, setup)
            except CallboardError as error:
                self._failure = CallboardError("replay.model_failed", error.message)
                raise
        rate = reply.cost * 1e6 / (reply.usage.total_tokens or 1)
        request.meter.price, request.meter.is_final = Price(input=rate, output=rate), True
        request.meter.usage = reply.usage
        request.emit(list(parts_of(played.step.blocks)))
        if reply.stop_reason == "length":
            return ModelReply(stop_reason="length", usage=reply.usage)
        return ModelReply(stop_reason="tool_use" if played.step.calls else "end", usage=reply.usage)

    async def tool(self, call: events.ToolRequested, run: RunTool) -> ToolResult:
        played, step, key = self._played, self._played.step, call.tool_use_id
        tool = self.config.settings.tools.get(call.tool_name)
        if isinstance(tool, ExternalTool) or (tool is None and step.has(key, "tool.deferred")):
            return await run()  # which gives the submitted result, as it was before any hook
        if not (step.has(key, "tool.started") and (result := step.result(key))):
            return await asyncio.Future()  # the log has no result, so the step ends without one
        if self._live_tools and live.can_run(tool):
            await self._news.join()  # all that led to this call has been compared
            if key in played.differing:  # as when a hook no longer makes its arguments safe
                return await asyncio.Future()
            today = await run()
            return evolve(today, output=self.move.text(today.output)) if self.move else today
        return ToolResult(result.output, result.stop_reason)
