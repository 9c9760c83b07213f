"""A View's items with what a page adds to them: a timeline, and Markdown and diffs rendered."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from callboard.messages.events import Event
from callboard.server.call import Admitted
from callboard.server.rendering import diffs, markdown
from callboard.server.stretches import stretch_until
from callboard.view import Item, Timeline, View, items

R = TypeVar("R")

ON_THE_LOOP = 500  # characters, at most, and no code block: its lexer may have to be imported
_BURST = 64  # events that are folded before other tasks get a turn


class Display:
    """Give it events as they are logged. It shows them as the caller may see them."""

    def __init__(self, call: Admitted, seq: int) -> None:
        self._call = call
        self._view, self._timeline = View(seq), Timeline()
        self._draft, self._draft_has_code = markdown.Draft(), False

    @classmethod
    async def at(cls, call: Admitted, seq: int) -> Display:
        """One that has seen the log up to `seq`."""
        assert call.session_id
        stretch = await stretch_until(call.host.store, call.session_id, seq, turns=1)
        display = cls(call, stretch.after)
        for event in stretch.events:
            await display._fold(event)
        return display

    async def apply(self, event: Event) -> list[Item]:
        shown: list[Item] = []
        for item in await self._fold(event):
            shown.append(item)
            if rendered := await self._render(item):
                shown.append(rendered)
        return shown

    async def _fold(self, event: Event) -> Iterable[Item]:
        if event.seq and event.seq % _BURST == 0:
            await asyncio.sleep(0)
        event = self._call.as_sent(event)
        return [*self._view.apply(event), *self._timeline.apply(event)]

    async def _render(self, item: Item) -> items.Rendered | None:
        match item:
            case items.Delta():
                return await self._render_draft(item)
            case items.Block():
                return await self._markdown(item.id, item.text)
            case items.Compaction(state="done"):
                return await self._markdown("compaction:", item.summary)
            case items.ToolCall(state="requested" | "rewritten"):
                return await diff_of(self._call, item.id, diffs.texts_of(item.name, item.input))
            case items.Approval(state="pending", request=asked) if asked.replaces:
                texts = diffs.texts_of(asked.tool_name, asked.input, asked.replaces)
                return await diff_of(self._call, item.id, texts)
        return None

    async def _render_draft(self, delta: items.Delta) -> items.Rendered | None:
        if not delta.offset:
            self._draft, self._draft_has_code = markdown.Draft(), False
        self._draft_has_code |= _may_have_code(delta.text)
        if not self._draft.add(delta.text):
            return None
        is_slow = self._draft_has_code or self._draft.size > ON_THE_LOOP
        keep, nodes = await _run(self._call, self._draft.render, is_slow)
        return items.Rendered(id=delta.id, nodes=tuple(nodes), keep=keep)

    async def _markdown(self, key: str, text: str) -> items.Rendered:
        is_slow = len(text) > ON_THE_LOOP or _may_have_code(text)
        nodes = await _run(self._call, partial(markdown.render, text), is_slow)
        return items.Rendered(id=key, nodes=tuple(nodes))


async def diff_of(call: Admitted, key: str, texts: tuple[str, str] | None) -> items.Rendered | None:
    if texts is None:
        return None
    nodes = await _run(call, partial(diffs.render, *texts), sum(map(len, texts)) > ON_THE_LOOP)
    return items.Rendered(id=key, nodes=tuple(nodes))


def _may_have_code(text: str) -> bool:
    return "``" in text or "~~" in text


async def _run(call: Admitted, render: Callable[[], R], is_slow: bool) -> R:
    if is_slow:
        return await call.host.threads.run(render)
    await asyncio.sleep(0)  # a page of many short texts must not hold the loop either
    return render()
