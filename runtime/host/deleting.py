"""Deletes sessions with their subagents, and the command output that they left on any host."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from callboard.actors.guardian import Delete, GuardianMessage
from callboard.actors.mailbox import Address
from callboard.actors.ports import Page, events_of
from callboard.actors.state.session_state import SessionState
from callboard.host import billing, worktrees
from callboard.host.host import Host
from callboard.messages.checks import SESSION_ID
from callboard.messages.codec import MAX_SEQ
from callboard.messages.errors import CallboardError, suppress_codes
from callboard.messages.json_safe import JsonObject
from callboard.storage.file_store import FileStore

MayDelete = Callable[[str], Awaitable[bool]]


class Deletion:
    """One call's work. Run it inside `finishing`."""

    def __init__(
        self,
        host: Host,
        guardian: Address[GuardianMessage],
        close_session: Callable[[str], Awaitable[None]],
    ) -> None:
        self.deleted: set[str] = set()
        self._host, self._store = host, host.store
        self._guardian, self._close_session = guardian, close_session

    @asynccontextmanager
    async def finishing(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if self.deleted and self._host.peers:
                await self._host.peers.remove_output_elsewhere(self.deleted)

    async def one(self, session_id: str) -> None:
        """Its subagents go last, so that a refusal leaves them all."""
        await self._close_session(session_id)
        children: list[str] = []
        metadata: JsonObject = {}
        worktree = None
        with suppress(CallboardError):  # a log that cannot be read can still be deleted
            async for event in events_of(self._store, session_id, 0, MAX_SEQ):
                if event.type in ("subagent.started", "subagent.assigned"):
                    children.append(event.payload.session_id)
                elif event.type == "session.created":
                    metadata, worktree = event.payload.metadata, event.payload.worktree
                elif event.type == "session.forked":
                    children.clear()  # those are its source's
        await billing.keep_account(self._host, session_id)
        await self._guardian.ask(Delete, session_id, metadata)
        self.deleted.add(session_id)
        if not isinstance(self._store, FileStore):  # which keeps it with the log
            await self._host.threads.run(self._host.remove_output, session_id)
        for child in filter(SESSION_ID.fullmatch, dict.fromkeys(children)):
            with suppress(CallboardError):
                await self.one(child)
        if worktree:
            await worktrees.leave(self._host, worktree, session_id)

    async def matching(
        self, metadata: JsonObject, cutoff: float | None, may_delete: MayDelete | None
    ) -> None:
        """One that cannot be deleted does not stop the rest, and is reported at the end."""
        parents = {
            info.id: info.parent
            async for info in billing.every_session(self._store, metadata)
            if cutoff is None or (info.created_at <= cutoff and info.state != "running")
        }

        async def attempt(session_id: str) -> None:
            if session_id in self.deleted or (may_delete and not await may_delete(session_id)):
                return
            parent = parents[session_id]
            if parent and (cutoff is not None or parent in parents) and await self._exists(parent):
                return  # it goes when its parent does
            if await self._matches(session_id, metadata, cutoff):
                await self.one(session_id)

        failures = await _failures_of(attempt, reversed(parents))  # a parent before its children
        failures = await _failures_of(attempt, failures)  # another host may have been deleting it
        if isinstance(self._store, FileStore):
            await self._store.finish_deletions()
            if may_delete is None:  # a client may not learn of sessions that are not known as its
                failures |= {each: _unreadable(each) for each in await self._store.unreadable()}
        if failures:
            first = next(iter(failures.values()))
            text = f"Deleted {len(self.deleted):,}, but not {len(failures):,}. {first.message}"
            raise CallboardError(first.code, text, retryable=first.retryable)

    async def _matches(self, session_id: str, metadata: JsonObject, cutoff: float | None) -> bool:
        """By its log as it is now: since the listing, it may have been used, or its id reused."""
        state = SessionState(session_id)
        async for event in events_of(self._store, session_id, 0, 1 if cutoff is None else MAX_SEQ):
            state.apply(event)
            if cutoff is not None and event.ts > cutoff:
                return False
            if event.seq == 1 and not metadata.items() <= event.payload.metadata.items():
                return False
        return not state.schedules.active  # which would be lost, for being rarer than the cutoff

    async def _exists(self, session_id: str) -> bool:
        with suppress_codes("session.not_found"):
            await self._store.read(Page(session_id=session_id, limit=0))
            return True
        return False


def _unreadable(session_id: str) -> CallboardError:
    text = (
        f"Session {session_id} may match, but cannot be read. Use delete_session if it should go."
    )
    return CallboardError("log.damaged", text)


async def _failures_of(
    attempt: Callable[[str], Awaitable[None]], session_ids: Iterable[str]
) -> dict[str, CallboardError]:
    failures = {}
    for session_id in session_ids:
        try:
            await attempt(session_id)
        except CallboardError as error:
            if error.code in ("store.unavailable", "harness.closed"):
                raise
            if error.code != "session.not_found":
                failures[session_id] = error
    return failures
