"""Each routed request has a handler on the server, and a method on the client."""

import inspect

import pytest

from callboard.client import Client, RemoteSession
from callboard.messages.requests import (
    ROUTED,
    CountSessions,
    GetDailyUsage,
    GetDefaultModel,
    ListAgents,
    ShutDown,
)
from tests.messages.samples import SAMPLES, host_options, over_http, prepared, serving


async def test_every_routed_request_is_served_over_http(host, work):
    harness, served = await host(**host_options()), set()
    async with serving(harness, work) as api:
        for sample in SAMPLES:
            if type(sample) in ROUTED:
                session, request = await prepared(harness, work, sample)
                await over_http(api, request, session.id)
                served.add(type(request))
    assert served == {*ROUTED}


class Sent(Exception):
    """Ends a method at its first request."""


class Recorder:
    """Stands in for the client's Transport."""

    def __init__(self):
        self.kinds = set()

    async def send(self, request, session_id=None):
        self.kinds.add(type(request))
        raise Sent

    send_once = send

    async def events(self, request, session_id=None):
        yield await self.send(request)

    async def disconnect(self):
        pass


async def use(method):
    """Call it with only what it requires."""
    parameters = inspect.signature(method).parameters.values()
    required = [each for each in parameters if each.default is each.empty]
    called = method(*(True if each.annotation == "bool" else "text" for each in required))
    await (called if inspect.isawaitable(called) else called.__aenter__())


async def test_every_routed_request_but_shutdown_is_sent_by_a_public_method(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr("callboard.client.harness.Transport", lambda *_: recorder)
    client = Client("unused")
    for owner in (client, RemoteSession(recorder, "s")):
        for name, method in inspect.getmembers(owner, inspect.ismethod):
            if not name.startswith("_") and method != client.close:
                with pytest.raises(Sent):
                    await use(method)
    for_front_ends = {ListAgents, GetDefaultModel, CountSessions, GetDailyUsage}
    assert recorder.kinds == {*ROUTED} - {ShutDown} - for_front_ends
