"""Small values, checks and waits that tests in every folder use."""

import asyncio
import gc
import io
import os
import shutil
import threading
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest
from PIL import Image

from callboard import CallboardError, Limits
from callboard.model import AssistantMessage, Text, ToolCall, ToolMessage, UserMessage
from callboard.sandbox import Bubblewrap

ROOT = Path(__file__).parents[2]
QUICK = Limits(retry_delay=0.001)


async def echo(text: str) -> str:
    """Return the text."""
    return text


def assert_paired(messages):
    """Each call is answered by the very next message, and nothing else is."""
    owed = []
    for message in messages:
        assert [result.call_id for result in getattr(message, "results", ())] == owed
        owed = [each.id for each in getattr(message, "blocks", ()) if isinstance(each, ToolCall)]
    assert owed == []


def picture(size=(8, 8), kind="PNG"):
    Image.new("RGB", size, "red").save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def pdf(*pages, **encryption):
    """A PDF with one line of text on each page."""
    from pypdf import PdfWriter
    from pypdf.generic import DictionaryObject, NameObject, StreamObject

    def named(**items):
        return DictionaryObject({NameObject(f"/{key}"): item for key, item in items.items()})

    writer = PdfWriter()
    font = named(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, drawing = writer.add_blank_page(200, 200), StreamObject()
        page.update(named(Resources=named(Font=named(F=font))))
        drawing.set_data(b"BT /F 12 Tf 10 100 Td (%b) Tj ET" % text.encode())
        page.replace_contents(drawing)
    if encryption:
        writer.encrypt(**encryption, owner_password="owner", algorithm="AES-128")
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def never():
    return asyncio.Event()


async def until(events, kind):
    """Return the events up to and including the next one of this type."""
    seen = []
    async for event in events:
        seen.append(event)
        if event.type == kind:
            return seen
    raise AssertionError(f"the feed ended before {kind}")


def payloads(events, kind):
    return [event.payload for event in events if event.type == kind]


def types(events):
    return [event.type for event in events]


def prompts(request):
    return [message.text for message in request.messages if isinstance(message, UserMessage)]


def offered(request):
    return request.system, [spec.name for spec in request.tools]


def replies(request):
    said = (m for m in request.messages if isinstance(m, AssistantMessage))
    return [block.text for m in said for block in m.blocks if isinstance(block, Text)]


def results(request):
    return [r for m in request.messages if isinstance(m, ToolMessage) for r in m.results]


def log_of(home, session_id="s"):
    return home / "sessions" / session_id / "log.jsonl"


def cut_log_after(path, kind):
    """Leave the log as a crash just after its first event of this type would."""
    lines = path.read_bytes().splitlines(keepends=True)
    last = next(i for i, line in enumerate(lines) if f'"type":"{kind}"'.encode() in line)
    path.write_bytes(b"".join(lines[: last + 1]))


@contextmanager
def fails(code, match=None):
    with pytest.raises(CallboardError, match=match) as caught:
        yield caught
    assert caught.value.code == code


async def gone(pid):
    """Wait until the process is dead. It is not our child, so there is no event to wait on."""
    async with asyncio.timeout(10):
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
                await asyncio.sleep(0.01)


async def appears(path):
    """Wait for a file that a command makes."""
    while not path.exists():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def all_unloaded(harness, but=0):
    """Wait until every session has unloaded, which makes no event."""
    while (await harness.stats()).open_sessions > but:  # noqa: ASYNC110
        await asyncio.sleep(0.005)


async def logged(harness, session_id, kind, count=1):
    """Return the log once it has so many such events. To subscribe might set the session going."""
    while types(history := await harness.read_history(session_id)).count(kind) < count:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return history


def footprint():
    """Tasks, threads, descriptors and children, but for those of the model server."""
    gc.collect()
    process = psutil.Process()
    ours = [task for task in asyncio.all_tasks() if "RequestHandler" not in repr(task)]
    files = process.num_fds() - len(process.net_connections())
    return len(ours), threading.active_count(), files, process.children(recursive=True)


def missing(what):
    """Skip on a user's machine, but never in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@cache
def sandbox(**options):
    if not shutil.which("bwrap"):
        missing("bubblewrap")
    return Bubblewrap(**options)
