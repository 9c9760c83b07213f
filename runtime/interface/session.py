"""The methods of a session, written once. Each sends a request from the request table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from datetime import datetime
from typing import Protocol, Self, TypeVar

from callboard.interface.files import Files
from callboard.interface.receipt import Receipt
from callboard.messages import requests
from callboard.messages.checks import StrPath, checked_text, model_name, random_id
from callboard.messages.errors import invalid_argument, session_closed
from callboard.messages.events import CompactionEnded, Event
from callboard.messages.json_safe import JsonObject, plain, to_json
from callboard.messages.values import (
    BackgroundTask,
    CommandInfo,
    Outcome,
    PromptKind,
    PromptReceipt,
    Rewind,
    Schedule,
    Status,
)

Images = Sequence[bytes | StrPath]
R = TypeVar("R")


class SessionLike(Protocol):
    """One conversation. Annotate with this to take a `Session` or a client's `RemoteSession`."""

    id: str

    @abstractmethod
    async def prompt(
        self,
        text: str,
        *,
        mode: PromptKind = "follow_up",
        prompt_id: str | None = None,
        images: Images = (),
        files: Files = (),
    ) -> Receipt:
        """Queue a prompt, and return once it is durable.

        A `follow_up` gets a turn of its own, and a `steer` joins the running one. A `prompt_id`
        makes it safe to send the prompt again. `images` and `files` are paths or bytes. A file is a
        PDF or text, and may also be a pair of its name and its bytes.
        """

    @abstractmethod
    async def run(
        self,
        text: str,
        *,
        mode: PromptKind = "follow_up",
        prompt_id: str | None = None,
        images: Images = (),
        files: Files = (),
    ) -> Outcome:
        """Prompt and wait. Raises if the turn failed. Cancelling withdraws or interrupts it."""

    @asynccontextmanager
    async def stream(
        self,
        text: str,
        *,
        mode: PromptKind = "follow_up",
        prompt_id: str | None = None,
        images: Images = (),
        files: Files = (),
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Prompt, and follow that prompt's turn to its end. Leaving early does not stop it."""
        async with self._subscribe(None, statuses=False) as live:
            receipt = await self.prompt(
                text, mode=mode, prompt_id=prompt_id, images=images, files=files
            )
            if receipt.stuck:
                raise receipt.stuck
            source: AbstractAsyncContextManager[AsyncIterator[Event]] = nullcontext(live)
            if receipt.duplicate:
                source = self._subscribe(receipt.seq - 1, statuses=False)
            async with source as feed, aclosing(_turn_of(self.id, receipt.id, feed)) as turn:
                yield turn

    def subscribe(
        self, *, after: int | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Live events until the session closes. With `after`, first those logged after it."""
        return self._subscribe(after, statuses=True)

    async def retry(self) -> Outcome:
        """Carry on after a failed turn with no new prompt, and wait. Raises if it fails again.

        No call that has run is run again. `retry.not_failed` means that there is nothing to retry.
        """
        retry = requests.Retry(prompt_id=random_id("prompt"))
        return await self._outcome_or_error(await self._send(retry))

    async def _outcome_or_error(self, receipt: PromptReceipt) -> Outcome:
        if receipt.stuck:
            raise receipt.stuck.exception()
        outcome = await self.outcome(receipt.id)
        if outcome.kind == "failed" and outcome.error:
            raise outcome.error
        return outcome

    @abstractmethod
    async def outcome(self, prompt_id: str) -> Outcome:
        """Wait for a prompt's outcome, or look it up if it has ended, even before a restart."""

    @abstractmethod
    async def history(self, *, after: int = 0, limit: int | None = None) -> list[Event]:
        """The logged events whose `seq` is above `after`, oldest first."""

    async def status(self) -> Status:
        """What the session is doing, what waits in it, and what it has spent."""
        return await self._send(requests.GetStatus())

    async def cancel_prompt(self, prompt_id: str) -> bool:
        """Withdraw a queued prompt, or interrupt the turn that it began. False if neither."""
        request = requests.Interrupt(prompt_id=checked_text("prompt_id", prompt_id))
        return (await self._send(request)).interrupted

    async def interrupt(self) -> bool:
        """Stop the running turn and keep the queue. False if there was nothing to stop."""
        return (await self._send(requests.Interrupt())).interrupted

    async def clear_queue(self) -> Status:
        """Drop the queued prompts, and let the running turn go on."""
        return await self._send(requests.ClearQueue())

    async def abort(self) -> bool:
        """Clear the queue and interrupt, as one step. False if there was nothing to stop."""
        return (await self._send(requests.Abort())).interrupted

    async def compact(self, instructions: str | None = None) -> CompactionEnded:
        """Replace older history with a summary; in a turn, before its next model call.

        Returns when that is done or interrupted, and raises if it failed.
        """
        return await self._send(requests.Compact(instructions=instructions))

    async def rewind(self, turn_id: str, *, files: bool = False) -> Rewind:
        """Take the conversation back to just before that turn, or that earlier rewind.

        With `files`, also undo what the session has done in the work folder since. Spending and
        settings stay as they are. It raises `session.busy` unless the session is idle.
        """
        key = random_id("rewind")
        return await self._send(requests.RewindSession(turn_id=turn_id, files=files, rewind_id=key))

    async def preview_rewind(self, turn_id: str) -> Rewind:
        """What `rewind(turn_id, files=True)` would do now, with a diff. It changes nothing."""
        return await self._send(requests.PreviewRewind(turn_id=turn_id))

    async def set_model(self, model: str | Sequence[str]) -> None:
        """Use this model, or these fallbacks, from the next request on.

        If it cannot be used, nothing changes.
        """
        await self._send(requests.SetModel(model=model_name(model)))

    async def set_agent(self, name: str) -> None:
        """Pass the conversation to another of the host's agents, from the next step on."""
        await self._send(requests.SetAgent(agent=name))

    async def release(self) -> None:
        """End a quarantine, so that the session's work goes on. Any other session is unchanged."""
        await self._send(requests.ReleaseSession())

    async def set_name(self, name: str) -> None:
        """Give the session the name that its status and listings show."""
        await self._send(requests.SetName(name=name))

    async def list_commands(self) -> list[CommandInfo]:
        """The slash commands that `run_command` takes, with the session's skills."""
        return await self._send(requests.ListCommands())

    async def run_command(self, text: str) -> Receipt | None:
        """Run a slash command. A skill is a prompt; the rest answer with `command.output`."""
        queued = await self._send(requests.RunCommand(text=text))
        return Receipt(queued, lambda: self.outcome(queued.id)) if queued else None

    @abstractmethod
    async def fork(self, *, at: str | int | None = None, id: str | None = None) -> Self:
        """Start a session from a copy of this one, up to the turn or the `seq` given as `at`."""

    async def resolve_approval(
        self,
        tool_use_id: str,
        approved: bool,
        *,
        feedback: str | None = None,
        by: str | None = None,
        always: bool = False,
    ) -> None:
        """Answer a pending approval. The model gets `feedback` with a refusal. `by` is logged.

        With `always`, the session also keeps the approval's `suggested_rules` as allow rules.
        """
        await self._send(
            requests.ResolveApproval(
                tool_use_id=tool_use_id, approved=approved, feedback=feedback, by=by, always=always
            )
        )

    async def submit_result(
        self, tool_use_id: str, output: object, *, failed: bool = False
    ) -> None:
        """Give an external tool's pending call its result. Any `output` but text goes as JSON."""
        try:
            text = output if isinstance(output, str) else to_json(plain(output)).decode()
        except (TypeError, ValueError) as error:
            raise invalid_argument(f"output must be text or JSON, but {error}.") from None
        await self._send(requests.SubmitResult(tool_use_id=tool_use_id, output=text, failed=failed))

    async def schedule(
        self,
        text: str,
        *,
        at: datetime | None = None,
        after: float | None = None,
        cron: str | None = None,
        tz: str = "UTC",
        schedule_id: str | None = None,
    ) -> Schedule:
        """Queue a prompt later: `at` a time, `after` some seconds, or as `cron` says, in `tz`.

        It lasts through restarts. A `schedule_id` that the session has had before adds nothing.
        """
        key = random_id("schedule") if schedule_id is None else schedule_id
        return await self._send(
            requests.AddSchedule(text=text, at=at, after=after, cron=cron, tz=tz, schedule_id=key)
        )

    async def list_schedules(self) -> list[Schedule]:
        """The schedules that have yet to fire, soonest first."""
        return await self._send(requests.ListSchedules())

    async def cancel_schedule(self, id: str) -> bool:
        """Stop a schedule from firing again. False if it is unknown, or would not have."""
        return await self._send(requests.CancelSchedule(schedule_id=checked_text("id", id)))

    async def answer_question(self, id: str, answer: str) -> None:
        """Answer a pending question. The answer is the result of its `ask_user` call."""
        request = requests.AnswerQuestion(question_id=checked_text("id", id), answer=answer)
        await self._send(request)

    async def list_background_tasks(self, *, active_only: bool = False) -> list[BackgroundTask]:
        """The commands that have gone on in the background, or only those that still run."""
        return await self._send(requests.ListTasks(active_only=active_only))

    async def get_background_task_output(
        self, task_id: str, *, offset: int = 0, limit: int | None = None
    ) -> str:
        """A task's output. `offset` and `limit` count characters. An unknown task has none."""
        return await self._send(requests.ReadOutput(task_id=task_id, offset=offset, limit=limit))

    async def stop_background_task(self, task_id: str, *, reason: str | None = None) -> None:
        """Stop a task, and return once it has exited. An unknown task is ignored."""
        await self._send(requests.StopTask(task_id=task_id, reason=reason))

    async def close(self) -> None:
        """Interrupt the turn and stop the processes. The queue and approvals wait for a resume."""
        await self._send(requests.CloseSession())

    async def stop(self) -> None:
        """Abort, then close."""
        await self._send(requests.StopSession())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r})"

    @abstractmethod
    async def _send(self, request: requests.SessionRequest[R]) -> R: ...

    @abstractmethod
    def _subscribe(
        self, after: int | None, *, statuses: bool
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Without `statuses`, it may leave out the `status.update` events."""


class HostedSession(SessionLike, Protocol):
    """A session as its own tools and hooks see it. It also has its `metadata`."""

    metadata: JsonObject


async def _turn_of(
    session_id: str, prompt_id: str, feed: AsyncIterator[Event]
) -> AsyncGenerator[Event]:
    turn_id = None
    async for event in feed:
        if event.seq and getattr(event.payload, "prompt_id", None) == prompt_id:
            turn_id = event.turn_id
        elif turn_id is None or event.turn_id != turn_id:
            continue
        yield event
        if event.seq and event.type in ("turn.ended", "prompt.dropped"):
            return
    raise session_closed(session_id)
