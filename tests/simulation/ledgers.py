"""What the referee knows of one log's background subagents, and of its rewinds."""

from collections import defaultdict

LOSSES = (("compaction.ended", "done"), ("turn.ended", "failed"))


class Assigned:
    def __init__(self):
        self.open = {}  # the ids of the calls that each subagent at work has yet to answer
        self.stopped = set()
        self.ever = set()
        self.reports = {}  # the record of each one that must wake the session, by its notice's id
        self._spent = defaultdict(set)

    def fold(self, kind, payload, record):
        child = payload.get("session_id")
        if kind == "subagent.assigned":
            self.open.setdefault(child, set()).add(payload["tool_use_id"])
            self.ever.add(child)
        elif kind == "subagent.stopped":
            self.stopped.add(child)
        elif kind == "log.repaired" and payload["lost_events"]:
            self.stopped.update(self.open)
        elif kind == "subagent.spent" and child in self.ever:
            if payload["child_seq"] in self._spent[child]:
                yield f"a request of {child} was counted twice"
            self._spent[child].add(payload["child_seq"])
        elif kind == "subagent.reported":
            yield from self._reported(child, payload, record)
        elif kind == "prompt.queued" and payload["prompt_id"].startswith("notice-sub-"):
            if not self.reports.pop(payload["prompt_id"], None):
                yield f"{payload['prompt_id']} woke the session, with no result to give"
        elif kind == "session.forked":
            self.open, self.reports, self.ever = {}, {}, set()

    def _reported(self, child, payload, record):
        ids, left = payload["tool_use_ids"], self.open.pop(child, set())
        if not set(ids) <= left:
            yield f"{child} reported twice"
        if child not in self.stopped:
            self.reports[f"notice-{child}-{ids[0]}"] = record
            if payload["status"] == "completed" and left - set(ids):
                self.open[child] = left - set(ids)

    def unended(self):
        calls = (("subagent.assigned", key) for keys in self.open.values() for key in sorted(keys))
        return [
            *calls,
            *(
                ("subagent.assigned", r["payload"]["tool_use_ids"][0])
                for r in self.reports.values()
            ),
        ]


class Conversation:
    """The prompts that the model must have, and those that it must not."""

    def __init__(self):
        self.prompts = ()
        self.is_whole = True  # no compaction or failure may have taken any of them
        self.delivered = set()
        self.points = {}  # both, just before each turn and each rewind

    def fold(self, kind, payload, record):
        if kind == "turn.started":
            self.points[record["turn_id"]] = self.prompts, self.is_whole
        elif kind == "message.append" and payload["prompt_id"].startswith("prompt-"):
            self.prompts += (payload["prompt_id"],)
            self.delivered.add(payload["prompt_id"])
        elif (kind, payload.get("outcome")) in LOSSES:
            self.is_whole = False
        elif kind == "session.rewound":
            self.points[payload["rewind_id"]] = self.prompts, self.is_whole
            self.prompts, self.is_whole = self.points.get(payload["before"], ((), False))

    def check(self, sent, is_summarised):
        if ghosts := self.delivered.intersection(sent).difference(self.prompts):
            yield f"the model still has {min(ghosts)}, which was rewound"
        if self.is_whole and not is_summarised and (lost := set(self.prompts) - set(sent)):
            yield f"the model has lost {min(lost)}"
