"""Checks the guarantees against the synced bytes. It shares no code with the runtime's folds."""

import hashlib
from collections import Counter, defaultdict

from callboard.model import AssistantMessage, ToolCall, ToolMessage, UserMessage
from tests.simulation.book import WAITS, Book, is_a_hooks

MAX_DEATHS = 3


class Referee:
    def __init__(self, durable, clock, *, verbose=False):
        self.problems = []
        self.counts = Counter()
        self.digest = hashlib.sha256()
        self.authors = authors = {}  # what the host that wrote each line lacked
        self.books = defaultdict(lambda: Book(authors))
        self.stopped = set()  # the sessions in which a caller has asked to stop a turn
        self.careful = set()  # the agents that must ask before a risk
        self.droppable = set()  # the prompts that a caller has asked to drop
        self._durable = durable
        self._clock = clock
        self._verbose = verbose
        self._runs = Counter()
        self._keys = {}
        self._guarded = set()
        self._sabotaged = set()

    def retire(self):
        """Let go of the world."""
        self._durable = self._clock = None

    def note(self, *words):
        line = f"{self._clock():.6f} {' '.join(map(str, words))}"
        self.digest.update(line.encode())
        if self._verbose:
            print(line)

    def require(self, condition, problem):
        if not condition:
            self.note("PROBLEM", problem)
            self.problems.append(problem)

    def book(self, session_id):
        book = self.books[session_id]
        known = len(book.records)
        for problem in book.read(self._durable(session_id)):
            self.require(False, f"{session_id}: {problem}")
        if self._verbose:
            for record in list(book.records.values())[known:]:
                shown = {k: v for k, v in record["payload"].items() if k != "work_dir"}
                print("LOG", session_id, record["seq"], record["ts"], record["type"], shown)
        return book

    def tree(self, session_id):
        """It, and the subagents that work for it."""
        facts = self.book(session_id).facts
        started = (r for (kind, key), r in facts.items() if kind == "subagent.started")
        live = [
            r["payload"] for r in started if ("result", r["payload"]["tool_use_id"]) not in facts
        ]
        children = [*(child["session_id"] for child in live), *self.book(session_id).assigned.open]
        return [session_id, *(each for child in children for each in self.tree(child))]

    def wrote(self, lacks, data):
        self.authors.update(dict.fromkeys(data.splitlines(), lacks))

    def synced(self, session_id, fact):
        record = self.book(session_id).facts.get(fact)
        self.require(record, f"{session_id}: {fact} was acted on before it was synced")
        return record and record["payload"]

    def accepted(self, session_id, prompt_id):
        """A power loss may zero the line that queued a prompt, and keep the one that took it."""
        if ("left the queue", prompt_id) not in self.book(session_id).facts:
            self.synced(session_id, ("queued", prompt_id))

    def crashed(self, actor, session_id):
        self.note("CRASH", actor, session_id)
        self.counts[f"crash of {actor}"] += 1
        self._sabotaged.add(session_id)

    def failed(self, session_id, code):
        if code in ("actor.crashed", "session.crash_loop"):
            spread = self._sabotaged.isdisjoint((session_id, None))
            self.require(not spread, f"{session_id} felt a neighbour's crash")

    def ended(self, session_id, prompt_id, outcome):
        if payload := self.synced(session_id, ("outcome", prompt_id)):
            logged = payload.get("outcome", "dropped")
            self.require(outcome.kind == logged, f"{prompt_id} was {outcome.kind}, not {logged}")
            self.failed(session_id, outcome.error and outcome.error.code)

    def saw(self, event, cursor):
        records = self.book(event.session_id).records
        logged = records.get(event.seq, {})
        same = (logged.get("type"), logged.get("ts")) == (event.type, event.ts)
        if not logged:  # a read repairs nothing, and the book stops short of damage
            start = f'{{"seq":{event.seq},"ts":{event.ts!r},'.encode()
            same = start in self._durable(event.session_id)
        self.require(same, f"event {event.seq} was published before it was synced")
        skipped = any(seq in records for seq in range(cursor + 1, event.seq))
        self.require(cursor < event.seq and not skipped, f"event {event.seq} came after {cursor}")

    def shown(self, session_id, status, host_began):
        """The hooks of an earlier host died with it, so none can take an answer."""
        pending = {each.tool_use_id for each in status.pending_approvals}
        pending |= {each.id for each in status.pending_questions}
        for key, asked, _ in self.book(session_id).waits_of_running_work():
            is_stale = key in pending and is_a_hooks(key) and asked["ts"] < host_began
            self.require(not is_stale, f"{key} outlived the work that asked: it is still shown")

    def guarded(self, token):
        self._guarded.add(token)

    def ran(self, session_id, token, key=None):
        """`key` is given by an idempotent tool, which may run once more for each logged resume."""
        self.note("tool runs", session_id, token)
        book = self.book(session_id)
        call = book.calls.get(token, {})
        self.synced(session_id, ("tool.started", call_id := call.get("tool_use_id")))
        most = 1 + book.resumes[call_id] if key else 1
        self.require(self._runs[token] < most, f"{token} ran twice")
        self.counts["idempotent calls run again"] += bool(self._runs[token])
        self._runs[token] += 1
        if key:
            is_own = self._keys.setdefault(token, key), self._keys.setdefault(key, token)
            self.require(is_own == (key, token), f"{token} has not one key of its own")
        if call.get("tool_name") == "poison" and not book.parent:
            results = (
                book.facts.get(("result", each["tool_use_id"]), {})
                for each in book.calls.values()
                if each["tool_name"] == "poison"
            )
            progress = sum(each.get("type") == "tool.completed" for each in results)
            most = MAX_DEATHS * (book.releases + progress + 1)
            self.require(self._runs[token] <= most, f"{token} kills host after host")
        if book.parent and session_id in (assigned := self.book(book.parent).assigned).ever:
            self.require(
                session_id in assigned.open, f"{token} ran after its subagent had reported"
            )
        verdict = book.facts.get(("approval.resolved", call_id))
        self.require(not verdict or verdict["payload"]["approved"], f"{token} was denied")
        agents = self._agents_binding(book, token)
        if call.get("tool_name") == "risk" and agents & self.careful:
            ruling = book.facts.get(("tool.screened", call_id), {}).get("payload", {}).get("ruling")
            self.require(verdict or ruling == "allow", f"{token} ran with a wider permission")
        if "guarded" in agents:
            self.require(token in self._guarded, f"{token} ran without its agent's hook")

    def _agents_binding(self, book, token):
        if book.is_damaged:  # a caller gives it a permission of its own
            return frozenset()
        if book.parent:
            parent = self.book(book.parent)
            agents = self._agents_binding(parent, book.task)
            return agents if parent.parent else agents & parent.agents  # a caller may reset them
        return book.bound_by.get(token, frozenset())

    def requested(self, request, session_id=None):
        self.counts["model requests"] += 1
        messages, awaited, ids = request.messages, [], []
        for message in messages:
            answers = [r.call_id for r in getattr(message, "results", ())]
            self.require(answers == awaited, f"calls {awaited} were answered by {answers}")
            awaited = [b.id for b in getattr(message, "blocks", ()) if isinstance(b, ToolCall)]
            ids += awaited
            self.require(not isinstance(message, ToolMessage) or answers, "an empty message")
        self.require(not isinstance(messages[-1], AssistantMessage), "nothing to answer")
        self.require(isinstance(messages[0], UserMessage), "the user does not speak first")
        self.require(len(set(ids)) == len(ids), "two calls have one id")
        said = [m.text for m in messages if isinstance(m, UserMessage) and m.text[:7] == "prompt-"]
        self.require(len(set(said)) == len(said), "a prompt was delivered twice")
        if session_id and request.purpose == "turn" and not self.book(session_id).is_damaged:
            sent = [text.split()[0] for text in said]
            is_summarised = messages[0].text.startswith("[Your note")
            for problem in self.book(session_id).conversation.check(sent, is_summarised):
                self.require(False, f"{session_id}: {problem}")

    def audit(self, session_ids, turn_budget=None, session_budget=None):
        """No reply is asked for once a budget is spent, and a turn's total holds its subagents'."""
        for session_id in session_ids:
            turns, total = defaultdict(Counter), 0
            aside = 0  # spent in the background, maybe since the latest request began
            charged_to = {}  # the turn that last assigned each background subagent
            overspent = set()  # the background subagents that must be stopped
            for record in self.book(session_id).records.values():
                kind, payload = record["type"], record["payload"]
                turn = turns[record["turn_id"]]
                tokens = (payload.get("usage") or {}).get("output_tokens", 0)
                if kind == "model.request-completed":
                    most = turn_budget and turn_budget.steps
                    self.require(not most or turn["steps"] < most, "a turn went past its budget")
                    most = session_budget and session_budget.tokens
                    self.require(not most or total < most, "a session went past its budget")
                if kind in ("model.request-completed", "turn.started"):
                    total, aside = total + aside, 0
                if kind == "subagent.spent" and record["turn_id"] is None:
                    aside += tokens
                    (its_turn := charged_to[payload["session_id"]])["aside"] += payload["steps"]
                    most = turn_budget and turn_budget.steps
                    if (most and its_turn["steps"] + its_turn["aside"] >= most) or (
                        session_budget and total + aside >= session_budget.tokens
                    ):
                        overspent.add(payload["session_id"])
                elif kind == "subagent.assigned":
                    charged_to[payload["session_id"]] = turn
                elif kind == "subagent.reported" and payload["session_id"] in overspent:
                    is_stopped = payload["session_id"] in self.book(session_id).assigned.stopped
                    self.require(is_stopped, "a background subagent went past the budget")
                elif kind in ("model.request-completed", "model.request-failed", "subagent.spent"):
                    steps = payload.get("steps", kind == "model.request-completed")
                    turn.update(steps=steps, tokens=tokens)
                    total += tokens
                elif kind == "turn.ended":
                    self.require(tokens >= turn["tokens"], "a turn's total leaves something out")
                    self.counts[f"ended as {payload['outcome']}"] += 1
                elif kind == "session.forked":
                    total = aside = 0
                elif kind == "log.repaired" and payload["lost_events"]:
                    break

    def audit_recovery(self, session_ids):
        """A carried turn outlives its hosts, and only their deaths can quarantine it."""
        failures = sum(n for name, n in self.counts.items() if name.startswith(("crash", "disk")))
        for session_id in session_ids:
            book = self.book(session_id)
            may_stop = session_id in self.stopped or book.is_damaged or "fork" in session_id
            for record in book.records.values():
                payload = record["payload"]  # a turn has no prompt if a crash tore its start
                if payload.get("outcome") == "interrupted" and payload.get("prompt_ids"):
                    self.require(may_stop, f"{session_id}: a turn was given up, and nobody asked")
                elif record["type"] == "session.quarantined":
                    is_due = self.counts["deaths at work"] + failures >= MAX_DEATHS
                    self.require(is_due, f"{session_id} was quarantined, though its hosts lived")

    def _check_passed_down(self, book, key, asked, end):
        """A subagent that ends well has had the answer which its parent took for it."""
        call_id, _, own_id = key.partition(".")
        result = book.facts.get(("result", call_id), {}).get("payload", {})
        started = book.facts.get(("subagent.started", call_id))
        if started and result.get("stop_reason") == "completed" and not is_a_hooks(key):
            child = self.book(started["payload"]["session_id"])
            got = child.facts.get((WAITS[asked["type"]], own_id), {}).get("payload", {})
            same = all(
                got.get(k) == end["payload"].get(k) for k in ("approved", "answer", "output")
            )
            is_excused = end["payload"].get("unanswered") or child.is_damaged or book.is_damaged
            self.require(same or is_excused, f"the answer to {key} never reached the subagent")

    def close_books(self, session_ids):
        for session_id in session_ids:
            book = self.book(session_id)
            self.require(not book.unended(), f"{session_id}: never ended: {book.unended()}")
            for key, asked, end in book.waits_of_running_work():
                self.counts["waits of running work"] += 1
                seqs = range(asked["seq"], max(book.records))
                may_be_lost = any(seq not in book.records for seq in seqs)
                self.require(end or may_be_lost, f"{key} outlived the work that asked: no end")
                if end:
                    self._check_passed_down(book, key, asked, end)
            for record in book.records.values():
                kind, payload = record["type"], record["payload"]
                self.counts[kind] += 1
                self.counts["firings"] += kind == "prompt.queued" and bool(
                    payload.get("schedule_id")
                )
                if kind == "prompt.dropped" and payload["reason"] != "forked":
                    prompt_id = payload["prompt_id"]
                    asked = prompt_id in self.droppable or not prompt_id.startswith("prompt-")
                    if prompt_id.startswith("prompt_"):  # a firing
                        asked = session_id in self.stopped or "fork" in session_id
                    self.require(asked, f"{prompt_id} was dropped, and nobody asked for that")
