"""Each request to a session works on a replica that does not own the session."""

from callboard import CallboardError
from callboard.api.session import opened
from callboard.cluster.owner_link import OwnerLink
from callboard.host.open_session import OpenSession
from callboard.messages import requests as r
from callboard.postgres import PostgresStore
from tests.messages.samples import SAMPLES, host_options, over_http, prepared, serving

# What the owner is sent for each request that does not go to it as it is.
SENT_INSTEAD = {
    r.GetStatus: [],
    r.ListTasks: [],
    r.ListSchedules: [],
    r.ReadEvents: [],
    r.GetOutcome: [],
    r.ListCommands: [],
    r.ResumeSession: [r.SetAgent],
    r.ForkSession: [],
    r.DeleteSession: [r.CloseSession],
    r.StopSession: [r.Abort, r.CloseSession],
    r.SendPrompt: [r.QueuePrompt],
    r.Retry: [r.QueuePrompt],
    r.RunCommand: [r.SetName, r.Say],
}


class Trips:
    """Each forwarded request with its result, as the replica and as the owner saw them."""

    def __init__(self, monkeypatch):
        self.owned = None
        self.at_replica, self.at_owner = [], []
        ask, send = OwnerLink.ask, OpenSession.send

        async def asking(link, request):
            try:
                result = await ask(link, request)
            except CallboardError as error:
                if isinstance(request, r.CloseSession) and error.code == "session.moved":
                    self.at_replica.append((request, None))  # a round saw it done first
                raise
            self.at_replica.append((request, result))
            return result

        async def sending(session, request, *local):
            result = await send(session, request, *local)
            if session is self.owned:
                self.at_owner.append((request, result))
            return result

        monkeypatch.setattr(OwnerLink, "ask", asking)
        monkeypatch.setattr(OpenSession, "send", sending)

    def watch(self, session):
        self.owned = opened(session)
        self.at_replica, self.at_owner = [], []


async def test_every_request_to_a_session_works_through_another_replica(
    host, url, home, work, monkeypatch
):
    owner = await host(**host_options(), store=PostgresStore(url), home_dir=home / "owner")
    other = await host(**host_options(), store=PostgresStore(url), home_dir=home / "other")
    trips = Trips(monkeypatch)
    async with serving(other, work) as api:
        for sample in SAMPLES:
            if not isinstance(sample, r.SessionRequest):
                continue
            owned, request = await prepared(owner, work, sample)
            trips.watch(owned)
            if isinstance(request, r.InternalRequest):
                result = await opened(await other.resume_session(owned.id)).send(request)
            else:
                result = await over_http(api, request, owned.id)
            assert trips.at_replica == trips.at_owner, request
            if type(request) in SENT_INSTEAD:
                sent = [type(each) for each, _ in trips.at_owner]
                assert sent == SENT_INSTEAD[type(request)], request
            else:
                assert trips.at_owner == [(request, result)]
            if isinstance(request, r.GetStatus | r.ListTasks | r.ListCommands):
                assert result == await opened(owned).send(request)
