"""Errors and endings, in the words of the providers that send them."""

import json

from callboard import Usage
from callboard.model import ModelError
from callboard.providers.protocols import endings, failures
from callboard.providers.protocols.anthropic_reader import MessagesReader
from callboard.providers.protocols.openai_chat_reader import ChatReader
from callboard.providers.protocols.openai_responses import ResponsesReader
from tests.support import echo, fails, model_server as wire, payloads
from tests.support.model_server import Fail, Raw, chunk, closing, ended, opening, said


def routed(cause):
    return {"message": "Provider returned error", "code": 400, "metadata": {"raw": cause}}


def read(reader, *events):
    for event in events:
        reader.read_json(json.dumps(event).encode(), [])
    return reader.finish([], saw_done=True)


ERRORS = {
    "context_overflow": [
        (400, "Prompt too long"),
        (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 50000"),
        (400, "Invalid request: Your request exceeded model token limit: 262144"),
        (400, "Range of input length should be [1, 30720]"),
        (400, "prompt token count of 140000 exceeds the limit of 128000"),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8)"),
        (400, routed("prompt is too long: 9 tokens > 8 maximum")),
    ],
    "quota": [
        (400, "Your credit balance is too low to access the Anthropic API."),
        (400, "You have reached your specified workspace API usage limits."),
        (429, {"message": "No.", "details": {"error_code": "enforced_spend_limit_reached"}}),
        (429, {"message": "No.", "code": "project_spend_limit_exceeded"}),
        (429, {"message": "No.", "type": "exceeded_current_quota_error"}),
        (429, {"message": "No.", "code": "1113"}),
    ],
    "refused": [
        (None, {"message": "Blocked.", "code": "bio_policy"}),
        (None, {"message": "Blocked.", "code": "misalignment_policy_violation"}),
        (400, {"message": "Flagged as violating our usage policy", "code": "invalid_prompt"}),
        (400, {"message": "The response was filtered.", "code": "content_filter"}),
        (400, "Content Exists Risk"),
        (403, {"message": "Moderated", "metadata": {"reasons": ["x"], "flagged_input": "y"}}),
    ],
    "invalid_request": [
        (400, "Invalid schema for function 'get_credit_balance': array schema missing items"),
        (400, "tools.3.custom.input_schema: 'set_content_filter' is not valid"),
        (None, {"message": "Unreadable.", "code": "invalid_image"}),
        (None, {"message": "Elsewhere.", "code": "data_residency_mismatch"}),
        (400, "max_tokens exceeds the limit of 8192"),
        (400, "Image size exceeds the limit of 5 MB"),
    ],
    "rate_limit": [
        (429, "Too many tokens: token limit exceeded for this minute"),
        (None, {"message": "Slow down.", "type": "too_many_requests"}),
    ],
    "auth": [(400, "API key not valid."), (None, {"message": "No.", "code": "invalid_api_key"})],
    "server": [(501, "Later"), (None, {"message": "Slow.", "type": "timeout_error"})],
}


def test_each_error_has_the_kind_that_says_what_to_do():
    for kind, errors in ERRORS.items():
        for status, error in errors:
            error = {"message": error} if isinstance(error, str) else error
            if status:
                found = failures.from_response(status, {}, json.dumps({"error": error}).encode())
            else:
                found = failures.from_stream(error)
            assert found.kind == kind, error


def test_a_gateways_error_shows_the_cause_behind_it():
    cause = json.dumps({"error": {"message": "Invalid `signature` in `thinking` block"}})
    assert "error: Invalid `signature` in" in failures.from_stream(routed(cause)).message


async def test_thinking_that_is_refused_behind_a_gateway_is_left_out(wired, server):
    refusal = Raw([{"error": routed("Invalid `signature` in `thinking` block")}])
    session = await wired("chat/m", wire.Say("One.", thinking="Hmm."), refusal)
    for text in "12":
        await session.run(text)
    assert ["Hmm." in json.dumps(body) for body in server.requests] == [False, True, False]


async def test_the_provider_may_say_whether_to_retry(wired, server):
    steps = (
        Fail(400, headers={"X-Should-Retry": "true"}),
        Fail(500, "x", {"X-Should-Retry": "false"}),
    )
    with fails("model.server") as caught:
        await (await wired("messages/m", *steps)).run("go")
    assert (len(server.requests), caught.value.retryable) == (2, False)


def test_only_a_reply_that_its_provider_finished_is_whole():
    def routed_stop(reason):
        return {"choices": [{"finish_reason": "stop", "native_finish_reason": reason}]}

    def incomplete(reason):
        return ended("incomplete", incomplete_details={"reason": reason})

    for reader, events, expected in [
        (ChatReader, [chunk("eos")], "end"),
        (ChatReader, [routed_stop("some_new_word")], "end"),
        (ChatReader, [chunk("model_length")], "length"),
        (ChatReader, [chunk("insufficient_system_resource")], "protocol"),
        (ChatReader, [chunk("network_error")], "protocol"),
        (ChatReader, [chunk("abort")], "protocol"),
        (ChatReader, [chunk("function_call_filter: MALFORMED_FUNCTION_CALL")], "protocol"),
        (ChatReader, [routed_stop("MALFORMED_FUNCTION_CALL")], "protocol"),
        (ChatReader, [chunk("sensitive")], "refused"),
        (ChatReader, [{"choices": [{"error": {"code": 502, "message": "Gone"}}]}], "server"),
        (MessagesReader, closing("stop_sequence"), "end"),
        (MessagesReader, closing("model_context_window_exceeded"), "length"),
        (MessagesReader, closing("schema_enforcement_failed"), "protocol"),
        (MessagesReader, closing("refusal"), "refused"),
        (ResponsesReader, [incomplete("max_output_tokens")], "length"),
        (ResponsesReader, [incomplete("content_filter")], "refused"),
        (ResponsesReader, [incomplete("upstream_died")], "protocol"),
        (ResponsesReader, [ended("cancelled")], "server"),
    ]:
        try:
            found = read(reader(), *events).stop_reason
        except ModelError as error:
            found = error.kind
        assert found == expected, events


async def test_a_paused_reply_is_sent_back_and_goes_on(wired, server, pausing):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    events = [
        opening(input_tokens=10),
        *wire.thought(0, "Hmm.", "signed"),
        *wire.block(1, search, {"type": "input_json_delta", "partial_json": '{"q": 1}'}),
        *said(2, "So far, "),
        *closing("pause_turn"),
    ]
    session = await wired("messages/m", Raw(events), wire.Say("so good.", input_tokens=20))
    outcome = await session.run("go")
    assert (outcome.text, outcome.usage) == (
        "So far, so good.",
        Usage(input_tokens=30, output_tokens=14),
    )
    assert (
        payloads(await session.history(), "model.request-completed")[0].context_usage.tokens == 27
    )
    assert server.requests[1]["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Hmm.", "signature": "signed"},
        search | {"input": {"q": 1}},
        {"type": "text", "text": "So far,"},
    ]


async def test_a_paused_reply_with_a_call_has_it_run_first(wired):
    events = [opening(), *wire.used(0, "echo", '{"text": "a"}'), *closing("pause_turn")]
    session = await wired("messages/m", Raw(events), tools=[echo])
    await session.run("go")
    assert [p.output for p in payloads(await session.history(), "tool.completed")] == ["a"]


async def test_endless_pauses_fail_and_are_paid_for(wired, server, pausing):
    server.default = Raw([opening(input_tokens=10), *said(0, "Wait."), *closing("pause_turn")])
    outcome = await (await (await wired("messages/m")).prompt("go")).outcome()
    assert (outcome.kind, len(server.requests)) == ("failed", endings.MAX_PAUSES + 1)
    assert outcome.usage.input_tokens == 10 * len(server.requests)


def test_usage_is_counted_wherever_and_however_it_comes():
    def last(**counts):
        return {"choices": [], "usage": counts}

    plain = {"prompt_tokens": 100, "completion_tokens": 9}
    apart = {"completion_tokens_details": {"reasoning_tokens": 7}}
    cached = Usage(input_tokens=40, cache_read_tokens=60, output_tokens=9)
    whole = Usage(input_tokens=100, output_tokens=9)
    for events, expected in [
        ([{"choices": [{"delta": {"content": "a"}, "usage": plain}]}], whole),
        ([chunk(content="a") | {"x_groq": {"usage": plain}}], whole),
        ([last(prompt_tokens=100), last(completion_tokens=9), last(prompt_tokens=0)], whole),
        ([last(input_tokens=100.0, output_tokens="9")], whole),
        ([last(prompt_tokens=100, completion_tokens=2, total_tokens=109)], whole),  # thinking apart
        ([last(prompt_tokens=100, completion_tokens=2, **apart)], whole),
        ([last(**plain, prompt_cache_hit_tokens=60)], cached),
        ([last(**plain, cached_tokens=60, total_tokens=109)], cached),
        ([last(prompt_tokens=40, completion_tokens=9, cache_read_input_tokens=60)], cached),
        ([chunk("stop") | {"timings": {"prompt_n": 40, "cache_n": 60, "predicted_n": 9}}], cached),
        (
            [last(**plain, cache_creation_input_tokens=70)],
            Usage(input_tokens=30, cache_write_tokens=70, output_tokens=9),
        ),
    ]:
        assert read(ChatReader(needs_reason=False), *events).usage == expected, events
    assert read(ResponsesReader(needs_reason=False), ended(usage=plain)).usage == whole
    late = {"type": "message_stop", "usage": {"cache_read_input_tokens": 60, "output_tokens": 9}}
    assert read(MessagesReader(needs_reason=False), opening(input_tokens=40), late).usage == cached
