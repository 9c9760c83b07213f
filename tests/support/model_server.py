"""A loopback server that plays a script on each protocol, and refuses an invalid history."""

import asyncio
import itertools
import json
import re
from collections import deque

from aiohttp import web
from attrs import define

_ids = itertools.count()


@define
class Say:
    text: str = ""
    calls: tuple = ()  # of (name, arguments)
    thinking: str = ""
    hang: bool = False
    input_tokens: int | None = None


@define
class Raw:
    """Events as objects or strings, or bytes to send as they are."""

    events: list
    then: str = "end"  # or "hang", "ping" or "drop"


@define
class Fail:
    status: int
    message: str = "scripted failure"
    headers: dict | None = None
    code: str | None = None


def runs(cmd, **more):
    return Say(calls=[("exec_command", {"cmd": cmd, **more})])


def chunk(finish=None, **delta):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def fragment(arguments, name=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def block(index, start, *deltas, stop=True):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    if stop:
        yield {"type": "content_block_stop", "index": index}


def thought(index, text, signature=None):
    deltas = [{"type": "thinking_delta", "thinking": text}]
    deltas += [{"type": "signature_delta", "signature": signature}] if signature else []
    start = {"type": "thinking", "thinking": "", "signature": ""}
    return block(index, start, *deltas, stop=bool(signature))


def said(index, text, stop=True):
    deltas = ({"type": "text_delta", "text": piece} for piece in halves(text))
    return block(index, {"type": "text", "text": ""}, *deltas, stop=stop)


def used(index, name, arguments):
    start = {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": name, "input": {}}
    deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in halves(arguments))
    return block(index, start, *deltas)


def opening(**usage):
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
    return {"type": "message_start", "message": {**message, "usage": {"output_tokens": 1, **usage}}}


def closing(reason):
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 7}}
    yield {"type": "message_stop"}


def halves(text):
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


def play_chat(say, tokens):
    yield chunk(role="assistant", content="")
    yield from (chunk(reasoning_content=piece) for piece in halves(say.thinking))
    yield from (chunk(content=piece) for piece in halves(say.text))
    for index, (name, arguments) in enumerate(say.calls):
        yield fragment("", name, index=index, id=f"call_{next(_ids)}", type="function")
        yield from (fragment(piece, index=index) for piece in halves(json.dumps(arguments)))
    if not say.hang:
        yield chunk("tool_calls" if say.calls else "stop")
        usage = {"prompt_tokens": tokens, "completion_tokens": 7, "total_tokens": tokens + 7}
        yield {**chunk(), "choices": [], "usage": usage}
        yield "[DONE]"


def play_messages(say, tokens):
    yield opening(input_tokens=tokens)
    index = itertools.count()
    if say.thinking:
        yield from thought(next(index), say.thinking, f"signed:{say.thinking}")
    if say.text:
        yield from said(next(index), say.text)
    for name, arguments in say.calls:
        yield from used(next(index), name, json.dumps(arguments))
    if not say.hang:
        yield from closing("tool_use" if say.calls else "end_turn")


def event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def item(index, whole, deltas="", text="", stop=True):
    """One output item of the Responses protocol, with `text` sent as events named `deltas`."""
    place = {"output_index": index}
    empty = {k: type(v)() for k, v in whole.items() if k in ("arguments", "content", "summary")}
    yield event("output_item.added", item=whole | empty, **place)
    for piece in halves(text):
        yield event(f"{deltas}.delta", delta=piece, item_id=whole["id"], **place)
    if stop:
        yield event("output_item.done", item=whole, **place)


def reasoned(index, text, stop=True):
    summary = [{"type": "summary_text", "text": text}]
    whole = {"type": "reasoning", "id": f"rs_{next(_ids)}", "summary": summary}
    whole["encrypted_content"] = f"signed:{text}"
    return item(index, whole, "reasoning_summary_text", text, stop)


def wrote(index, text, stop=True, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    whole = {"type": "message", "id": f"msg_{next(_ids)}", "role": "assistant", "content": content}
    return item(index, whole | fields, "output_text", text, stop)


def called(index, name, arguments, stop=True, **fields):
    labels = {"id": f"fc_{next(_ids)}", "call_id": f"call_{next(_ids)}"}
    whole = {"type": "function_call", "name": name, "arguments": arguments, **labels, **fields}
    return item(index, whole, "function_call_arguments", arguments, stop)


def ended(status="completed", **fields):
    return event(status, response={"id": "r", "status": status, "output": [], **fields})


def play_responses(say, tokens):
    yield event("created", response={"id": "r", "status": "in_progress", "output": []})
    index = itertools.count()
    if say.thinking:
        yield from reasoned(next(index), say.thinking)
    if say.text:
        yield from wrote(next(index), say.text)
    for name, arguments in say.calls:
        yield from called(next(index), name, json.dumps(arguments))
    if not say.hang:
        yield ended(usage={"input_tokens": tokens, "output_tokens": 7})


def history(body):
    """A request's messages, or its items on the Responses protocol."""
    return body["input"] if "input" in body else body["messages"]


def texts(content):
    """The text of content that is a string or a list of parts."""
    return [content] if isinstance(content, str) else [p["text"] for p in content if "text" in p]


def steps_of_chat(body):
    """Flatten a history to (kind, value) pairs, checking what is particular to the protocol."""
    for message in body["messages"]:
        calls = message.get("tool_calls")
        assert calls != [], "empty tool_calls"
        if message["role"] == "tool":
            assert "".join(texts(message["content"])).strip(), "blank result"
            assert "image_url" not in [p["type"] for p in message["content"] if isinstance(p, dict)]
            yield "result", message["tool_call_id"]
            continue
        yield "role", message["role"]
        if message["content"] or not calls:
            yield from (("text", text) for text in texts(message["content"]))
        for call in calls or ():
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            yield "call", call["id"]


def steps_of_messages(body):
    unsigned = body["model"] == "unsigned"
    for message in body["messages"]:
        assert message["content"], "empty message"
        if message["content"][0]["type"] != "tool_result":
            yield "role", message["role"]
        for part in message["content"]:
            match part:
                case {"type": "text", "text": text}:
                    yield "text", text
                case {"type": "tool_use", "id": call_id, "input": dict()}:
                    yield "call", call_id
                case {"type": "tool_result", "tool_use_id": call_id, "content": content}:
                    assert content, "blank result"
                    yield "result", call_id
                case {"type": "thinking", "thinking": text, "signature": signature}:
                    assert signature == f"signed:{text}" or unsigned, "altered thinking"
                case _:
                    assert part["type"] in ("redacted_thinking", "image", "document"), part


def steps_of_responses(body):
    assert body["store"] is False, "the reply would be stored"
    replying = has_reasoning = False
    for part, following in itertools.pairwise([*body["input"], {}]):
        if is_output(part) and not replying:
            yield "role", "assistant"
        replying = is_output(part)
        has_reasoning = replying and (has_reasoning or part["type"] == "reasoning")
        assert has_reasoning or "id" not in part, "an item without its reasoning"
        match part:
            case {"type": "message", "role": role, "content": content}:
                yield from [] if replying else [("role", role)]
                yield from (("text", text) for text in texts(content))
            case {"type": "function_call", "call_id": call_id, "arguments": arguments}:
                assert isinstance(json.loads(arguments), dict)
                yield "call", call_id
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                assert "".join(texts(output)).strip(), "blank result"
                yield "result", call_id
            case _:
                signed = "signed:" + "".join(texts(part["summary"]))
                assert part.get("content") or part["encrypted_content"] == signed, "altered"
                assert is_output(following), "reasoning without its following item"


def is_output(part):
    return part.get("role") == "assistant" or part.get("type") in ("reasoning", "function_call")


def check(steps):
    owed, seen, role = deque(), set(), None
    for kind, value in steps:
        if kind == "call":
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", value), f"malformed id {value!r}"
            assert value not in seen, f"repeated id {value}"
            seen.add(value)
            owed.append(value)
        elif kind == "result":
            assert owed, f"result {value} has no call"
            assert owed.popleft() == value, f"result {value} is out of order"
            role = "tool"
        elif kind == "role":
            assert not owed, f"calls without results: {owed}"
            role = value
        else:
            assert value.strip(), "blank text"
    assert not owed, f"calls without results: {owed}"
    assert role in ("user", "tool"), "the history ends with the assistant"


PROTOCOLS = {
    "/v1/chat/completions": (steps_of_chat, play_chat),
    "/v1/messages": (steps_of_messages, play_messages),
    "/v1/responses": (steps_of_responses, play_responses),
}


class ModelServer:
    def __init__(self):
        self.requests = []
        self.headers = []
        self.refused = []
        self.window = 1_000_000
        self.default = Say("ok")
        self.hung_up = asyncio.Event()
        self._steps = deque()

    def script(self, *steps):
        self._steps.extend(Say(step) if isinstance(step, str) else step for step in steps)

    def models_json(self, **model):
        common = {"apiKey": "secret-key", "models": [{"id": "m", **model}, {"id": "other"}]}
        chat = {**common, "api": "openai-completions", "baseUrl": f"{self.url}/v1"}
        messages = {**common, "api": "anthropic-messages", "baseUrl": self.url}
        responses = {**chat, "api": "openai-responses"}
        return {"providers": {"chat": chat, "messages": messages, "responses": responses}}

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_routes(web.post(path, self._answer) for path in PROTOCOLS)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exc_info):
        await self._runner.cleanup()

    async def _answer(self, request):
        flatten, play = PROTOCOLS[request.path]
        data = await request.read()
        try:
            body = json.loads(data)
            json.dumps(body, ensure_ascii=False).encode()
            check(flatten(body))
        except Exception as error:
            self.refused.append(repr(error))
            return self._fail(Fail(400, repr(error)))
        self.requests.append(body)
        self.headers.append(request.headers)
        if (tokens := len(data) // 4) > self.window:
            return self._fail(Fail(400, f"prompt is too long: {tokens} > {self.window}"))
        step = self._steps.popleft() if self._steps else self.default
        step = step(body) if callable(step) else step
        if isinstance(step, Fail):
            return self._fail(step)
        if isinstance(step, Say):
            step = Raw(
                list(play(step, step.input_tokens or tokens)), "ping" if step.hang else "end"
            )
        try:
            return await self._stream(request, step)
        except (asyncio.CancelledError, ConnectionError):
            self.hung_up.set()
            raise asyncio.CancelledError from None

    async def _stream(self, request, step):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for data in step.events:
            if isinstance(data, dict):
                name = f"event: {data['type']}\n" if "type" in data else ""
                data = f"{name}data: {json.dumps(data)}\n\n".encode()
            await response.write(data if isinstance(data, bytes) else f"data: {data}\n\n".encode())
        for _ in range(3000 if step.then in ("hang", "ping") else 0):
            await response.write(b": ping\n\n" if step.then == "ping" else b"")
            await asyncio.sleep(0.02)
        if step.then == "drop":
            request.transport.close()
        return response

    def _fail(self, step):
        body = {"error": {"message": step.message, "code": step.code}}
        return web.json_response(body, status=step.status, headers=step.headers)
