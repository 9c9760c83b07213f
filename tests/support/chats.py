"""Plain clients of the two chat protocols, with one interface. They keep no history themselves."""

import itertools
import json
from urllib.parse import quote

from attrs import define

from callboard.messages.conversation import UserMessage

_runs = itertools.count()


class Events(list):
    """A run's events."""

    def of(self, *kinds):
        return [event for event in self if event["type"] in kinds]

    @property
    def text(self):
        return "".join(each["delta"] for each in self.of("TEXT_MESSAGE_CONTENT", "text-delta"))

    @property
    def state(self):
        return {"callboard": self.of("STATE_DELTA")[-1]["delta"][0]["value"]}


def heard(request):
    return " / ".join(each.text for each in request.messages if isinstance(each, UserMessage))


def results(request):
    return " / ".join(result.text for each in request.messages for result in each.results)


async def approve(chat, history, key, approved=True, **more):
    history, fields = chat.approving(history, key, approved)
    return await chat.post(*history, **fields, **more)


async def events_in(response):
    assert response.status == 200, await response.text()
    lines = (await response.text()).splitlines()
    return Events(json.loads(line[6:]) for line in lines if line.startswith("data: {"))


@define
class Chat:
    api: object
    thread: str = "t"
    headers: dict = None
    agent: str = ""

    def open(self, *messages, **more):
        body = self.body(list(messages), **more)
        return self.api.request("POST", self.path + self.agent, self.headers, json=body)

    async def post(self, *messages, **more):
        async with self.open(*messages, **more) as response:
            return await events_in(response)

    async def refusal(self, *messages, **more):
        async with self.open(*messages, **more) as response:
            assert response.status != 200, await response.text()
            return response.status, (await response.json())["msg"]

    async def hang_up_at(self, word, *messages, **more):
        async with self.open(*messages, **more) as response:
            assert (await response.content.readuntil(word.encode())).endswith(word.encode())

    @property
    def stream(self):
        return f"{self.path}{self.agent}/{quote(self.thread, safe='')}/stream"


class AgUi(Chat):
    path = "ag-ui"

    def body(self, messages, tools=(), again=False, **more):
        tools = [{"name": name, "description": "The client's."} for name in tools]
        run_id = f"run{next(_runs)}" if again else "run"
        return {
            "threadId": self.thread,
            "runId": run_id,
            "messages": messages,
            "tools": tools,
            **more,
        }

    def said(self, key, text, role="user", url=None):
        if url:
            file = {"type": "image", "source": {"type": "url", "value": url}}
            text = [{"type": "text", "text": text}, file]
        return {"id": key, "role": role, "content": text}

    def result(self, key, output):
        return {"id": f"r{key}", "role": "tool", "toolCallId": key, "content": output}

    def approving(self, history, key, approved=True):
        entry = {"interruptId": key, "status": "resolved", "payload": {"approved": approved}}
        return history, {"resume": [entry]}

    def waits(self, events):
        outcome = events[-1]["outcome"]
        return [each["id"] for each in outcome.get("interrupts", ())] or outcome[
            "pendingToolCallIds"
        ]


class AiSdk(Chat):
    path = "ai-sdk"

    def body(self, messages, tools=(), again=False, **more):
        tools = {name: {"description": "The client's."} for name in tools}
        trigger = "regenerate-message" if again else "submit-message"
        return {"id": self.thread, "messages": messages, "tools": tools, "trigger": trigger, **more}

    def said(self, key, text, role="user", url=None):
        files = [{"type": "file", "mediaType": "image/png", "url": url}] if url else []
        return {"id": key, "role": role, "parts": [{"type": "text", "text": text}, *files]}

    def _part(self, key, **fields):
        part = {"type": "tool-any", "toolCallId": key, **fields}
        return {"id": "reply", "role": "assistant", "parts": [part]}

    def result(self, key, output):
        return self._part(key, state="output-available", output=output)

    def approving(self, history, key, approved=True):
        approval = {"id": key, "approved": approved}
        return [*history, self._part(key, state="approval-responded", approval=approval)], {}

    def waits(self, events):
        calls = [e for e in events.of("tool-input-available") if not e["providerExecuted"]]
        return [each["toolCallId"] for each in events.of("tool-approval-request") or calls]
