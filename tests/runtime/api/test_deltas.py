"""Most deltas skip the kernel. They must still agree with the log, in order and in content."""

import asyncio
import random
from contextlib import suppress
from itertools import groupby

import pytest

from callboard.events import ThinkingDelta
from callboard.model import ModelInfo, ModelReply

SETTLED_BY = {"text.delta": "model.text", "thinking.delta": "model.thinking"}


class Babbler:
    """It changes between text and thinking, with or without a pause, and is slow to stop."""

    info = ModelInfo(provider="test", id="babbler")

    def __init__(self, seed):
        self._random = random.Random(seed)

    async def respond(self, request):
        kind = str
        for number in range(300):
            if self._random.random() < 0.15:
                kind = self._random.choice([str, lambda text: ThinkingDelta(text=text)])
            request.emit([kind(f"{number}.{n} ") for n in range(self._random.randint(1, 2))])
            if self._random.random() < 0.4:
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0)
        return ModelReply()


@pytest.mark.parametrize("seed", range(4))
async def test_each_block_follows_exactly_its_own_deltas(host, seed):
    session = await (await host(model=Babbler(seed))).create_session()
    seen, asked = [], []
    async with session.subscribe() as events:
        await session.prompt("Talk.")
        async for event in events:
            seen.append(event)
            if len(seen) == 30:  # later deltas must wait for this to be durable
                asked.append(asyncio.create_task(session.set_name("A name")))
            if len(seen) == 12 and seed % 2:
                asked.append(asyncio.create_task(session.interrupt()))
            if event.type == "turn.ended":
                break
    await asyncio.gather(*asked)

    assert event.payload.outcome == ("interrupted" if seed % 2 else "done")
    of_reply = [e for e in seen if e.type in (*SETTLED_BY, *SETTLED_BY.values())]
    runs = [
        (kind, "".join(e.payload.text for e in run))
        for kind, run in groupby(of_reply, lambda e: e.type)
    ]
    assert runs
    assert [(SETTLED_BY[kind], text) for kind, text in runs[::2]] == runs[1::2]
    numbers = [float(word) for _, text in runs[::2] for word in text.split()]
    assert numbers == sorted(set(numbers))


async def test_what_an_earlier_request_emits_late_joins_no_later_reply(host):
    class Careless(Babbler):
        async def respond(self, request):
            requests.append(request)
            request.emit(["mine"])
            await anext(e async for e in events if e.type == "text.delta")
            if len(requests) == 2:
                requests[0].emit([" stale"])
            return ModelReply()

    requests = []
    session = await (await host(model=Careless(0))).create_session()
    async with session.subscribe() as events:
        assert [(await session.run(text)).text for text in "ab"] == ["mine", "mine"]
