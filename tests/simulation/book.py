"""One session's durable log, for the referee. It shares no code with the runtime's folds."""

from collections import Counter

from callboard.messages.json_safe import from_json
from tests.simulation.fakes import DEPLOYED_LATER, LATE, PERIOD, RESET
from tests.simulation.ledgers import Assigned, Conversation

DELIVERED = ("message.append", "command.invoked")
ANSWERED = ("tool.completed", "tool.cancelled")
WAITS = {
    "approval.requested": "approval.resolved",
    "question.asked": "question.answered",
    "tool.deferred": "tool.submitted",
}
STARTS = ("tool.started", "tool.resumed", "tool.deferred")
REPEATED = ("tool.suspended", "tool.resumed", "tool.screened")
ENDS = {
    "queued": "outcome",
    "left the queue": "outcome",
    "turn.started": "turn.ended",
    "tool.requested": "result",
    "background.started": "background.ended",
}


def is_a_hooks(wait_id):
    return "hook" in wait_id.split(".")[:-1]


class Book:
    """Each fact that must happen at most once is a key of `facts`."""

    def __init__(self, authors):
        self.data = b""
        self.records = {}
        self.facts = {}
        self.calls = {}  # by the token in their arguments
        self.bound_by = {}  # the agents that bind each call, by its token
        self.waits = {}  # the records of those that are open, by id
        self.timers = {}  # when each schedule is due, and whether it repeats
        self.assigned, self.conversation = Assigned(), Conversation()
        self.resumes = Counter()  # by call
        self.parent = self.task = self._last_kind = None
        self.is_damaged = self.is_quarantined = self.has_had_timers = False
        self.releases = 0
        self._authors = authors  # what the host that wrote each line lacked
        self.agents = self._agents_of_step = frozenset()
        self._needs_hook = self._is_stopping = self._is_parked = False

    def read(self, data):
        """Return what is wrong with the new records. Damage is left until it has been repaired."""
        if not data.startswith(self.data):
            return ["synced bytes were lost or changed"]
        try:
            *lines, torn = data[len(self.data) :].split(b"\n")
            records = [(from_json(line), self._authors.get(line, "unknown")) for line in lines]
        except ValueError:
            return []
        self.data = data[: len(data) - len(torn)]
        return [problem for each in records for problem in self._fold(*each)]

    def _fold(self, record, lacks):
        kind, payload, last = record["type"], record["payload"], next(reversed(self.records), 0)
        if record["seq"] <= last:
            yield f"seq {record['seq']} does not rise"
        self.is_damaged |= record["seq"] > last + 1
        self.records[record["seq"]] = record
        is_reply = kind == "model.request-completed"
        is_late_reply = is_reply and payload["usage"]["output_tokens"] == LATE
        if is_late_reply or f"late-{LATE}" in payload.get("text", ""):  # though its usage counts
            yield f"a cancelled request's result was taken as {kind}"
        for fact in _facts(kind, record.get("turn_id"), payload):
            if fact in self.facts:
                yield f"{fact} happened twice"
            self.facts[fact] = record
        if kind == "tool.screened":
            self.facts[kind, payload["tool_use_id"]] = record
        self._follow_agents(kind, payload)
        self._last_kind = kind
        yield from self._check_author(kind, payload, lacks)
        yield from self._follow_waits(kind, payload, record)
        self.conversation.fold(kind, payload, record)
        yield from [p for p in self.assigned.fold(kind, payload, record) if not self.is_damaged]
        yield from self._follow_timers(kind, payload, record["ts"])
        if kind in ("session.quarantined", "session.released", "turn.ended"):
            self.is_quarantined = kind == "session.quarantined"
            self.releases += kind == "session.released"

    def _follow_agents(self, kind, payload):
        """Only a caller passes a session to RESET, and only a model to any other agent."""
        if kind == "session.created":
            self.parent, self.agents = payload.get("parent"), frozenset([payload.get("agent")])
        elif kind == "session.agent":
            kept = () if payload["agent"] == RESET else self.agents
            if self._last_kind == "session.forked" and RESET in payload["earlier_agents"]:
                kept = payload["bound_by"]  # its source was reset after the point of the fork
            self.agents = frozenset([*kept, payload["agent"]])
        elif kind in ("turn.started", *ANSWERED):
            self._agents_of_step = self.agents
        elif kind == "prompt.queued" and payload.get("source") == "parent":
            self.task = payload["text"]
        elif kind == "tool.requested":
            for token in payload["input"].values():
                self.calls[token] = payload
                self.bound_by[token] = self.agents & self._agents_of_step

    def _check_author(self, kind, payload, lacks):
        """An unfit host ends a call only for a person: by an answer, a deadline or a stop."""
        self._is_parked = payload.get("parked", self._is_parked)
        if kind in ("user.interrupted", "limit.reached", "turn.started"):
            self._is_stopping = kind != "turn.started"
        if kind in ("session.created", "turn.started") and lacks not in ("hook", "unknown"):
            self._needs_hook = True
        asked = self.facts.get(("tool.requested", payload.get("tool_use_id")))
        name = asked and asked["payload"]["tool_name"]
        if not (
            lacks == "agent"
            or (lacks == "hook" and self._needs_hook and not self.is_damaged)
            or (lacks == "tool" and name in DEPLOYED_LATER)
        ):
            return
        if kind in (*STARTS, "turn.started", "model.request-completed"):
            yield f"a host that lacks the {lacks} wrote {kind}"
        elif kind in ANSWERED and not (self._is_stopping or self.is_damaged):
            is_persons = name == "ask_user" or payload.get("reason") in ("denied", "expired")
            is_left = self.parent or (self._is_parked and not self.waits)  # any host would end it
            if not (is_persons or (is_left and payload.get("reason") == "resume-recovery")):
                yield f"a host that lacks the {lacks} failed a call to {name}"

    def _follow_waits(self, kind, payload, record):
        key = payload.get("tool_use_id") or payload.get("id")
        if kind in WAITS:
            self.waits[key] = record
        elif kind in (*WAITS.values(), *ANSWERED, "tool.started"):
            self.waits.pop(key, None)
        elif kind == "turn.ended":
            self.waits = {k: v for k, v in self.waits.items() if v["turn_id"] is None}
        elif kind == "tool.resumed":
            self.resumes[key] += 1
        if kind in ANSWERED and (deferred := self.facts.get(("tool.deferred", key))):
            given = self.facts.get(("tool.submitted", key), {}).get("payload", {}).get("output")
            is_denied = "The tool result was denied" in payload.get("output", "")  # by a hook
            is_other = kind == "tool.completed" and payload["output"] != given
            if is_other and not (is_denied or self.is_damaged):
                yield f"the result of {key} is not the one that was submitted"
            deadline = deferred["payload"].get("deadline") or float("inf")
            if payload.get("reason") == "expired" and (given or record["ts"] < deadline):
                yield f"{key} expired before its time"

    def _follow_timers(self, kind, payload, now):
        key = payload.get("schedule_id")
        if kind == "session.forked":
            self.timers, self.has_had_timers = {}, False
        elif kind == "schedule.created":
            self.has_had_timers, repeats = True, bool(payload.get("cron"))
            self.timers[key] = _next_tick(now) if repeats else payload["next_at"], repeats
        elif kind == "schedule.cancelled":
            self.timers.pop(key, None)
        elif kind == "prompt.queued" and key:
            due, repeats = self.timers.pop(key, (None, False))
            if due is None:
                yield f"{key} fired again, or after it was cancelled"
            elif now < due:
                yield f"{key} fired early, or twice for one time"
            if repeats:
                self.timers[key] = _next_tick(now), True
                if payload.get("next_at") != _next_tick(now):
                    yield f"{key} will not fire at its next time"

    def unended(self):
        left = (f for f in self.facts if f[0] in ENDS and (ENDS[f[0]], f[1]) not in self.facts)
        return [*left, *self.assigned.unended()]

    def only_waits(self):
        """Whether all its work waits for somebody, in a way that needs no host."""
        left = self.unended()
        calls = {key for kind, key in left if kind == "tool.requested"}
        waiting = {key.partition(".")[0] for key in self.waits}
        needs_host = any(map(is_a_hooks, self.waits)) or "background.started" in dict(left)
        needs_host |= not calls and any(kind != "subagent.assigned" for kind, _ in left)
        work = calls | self.assigned.open.keys()
        return bool(work) and work <= waiting and not needs_host

    def waits_of_running_work(self):
        """Each wait that a hook or subagent opened: its id, its record, and its end's or None."""
        for (kind, key), record in self.facts.items():
            if kind in WAITS and "." in key:
                yield key, record, self.facts.get((WAITS[kind], key))


def _next_tick(now):
    return (now // PERIOD + 1) * PERIOD


def _facts(kind, turn_id, payload):
    if kind == "prompt.queued":
        return [("queued", payload["prompt_id"])]
    if kind in DELIVERED:
        return [("left the queue", payload["prompt_id"])]
    if kind == "prompt.dropped":
        return [("left the queue", payload["prompt_id"]), ("outcome", payload["prompt_id"])]
    if kind == "turn.ended":
        return [(kind, turn_id), *(("outcome", each) for each in payload.get("prompt_ids", ()))]
    if kind == "turn.started":
        return [(kind, turn_id)]
    if kind in ANSWERED:
        return [("result", payload["tool_use_id"])]
    key = next(filter(None, map(payload.get, ("tool_use_id", "task_id", "id", "schedule_id"))), 0)
    return [(kind, key)] if key and kind not in REPEATED else []
