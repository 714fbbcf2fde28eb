"""Converse and Chat Completions read as the Messages body that says the same."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_claude.formats.apis import CHAT, CONVERSE, RESPONSES
from otel_claude.formats.messages import WRAP_UP_WORDS
from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import MODEL, user

MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
POINT = {"cachePoint": {"type": "default", "ttl": "1h"}}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 2000}}
MESSAGES = {
    **THINKING,
    "max_tokens": 5000,
    "system": [{"type": "text", "text": "Rules", **MARK}],
    "tools": [{"name": "search", "description": "Finds.", "input_schema": {"type": "object"}, **MARK}],
    "tool_choice": {"type": "tool", "name": "search"},
    "messages": [
        *user(
            [
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aW1n"}},
                {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "cGRm"}},
            ]
        ),
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": i, "name": "search", "input": {"q": 1}} for i in "ab"],
        },
        *user(
            [
                {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": '{"n":2}'}]},
                {"type": "tool_result", "tool_use_id": "b", "content": [], "is_error": True, **MARK},
            ]
        ),
    ],
}
IN_CONVERSE = {
    "additionalModelRequestFields": THINKING,
    "inferenceConfig": {"maxTokens": 5000},
    "system": [{"text": "Rules"}, POINT],
    "toolConfig": {
        "tools": [
            {"toolSpec": {"name": "search", "description": "Finds.", "inputSchema": {"json": {"type": "object"}}}},
            POINT,
        ],
        "toolChoice": {"tool": {"name": "search"}},
    },
    "messages": [
        *user(
            [
                {"image": {"format": "png", "source": {"bytes": "aW1n"}}},
                {"document": {"format": "pdf", "name": "a", "source": {"bytes": "cGRm"}}},
            ]
        ),
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": i, "name": "search", "input": {"q": 1}}} for i in "ab"],
        },
        *user(
            [
                {"toolResult": {"toolUseId": "a", "content": [{"json": {"n": 2}}]}},
                {"toolResult": {"toolUseId": "b", "content": [], "status": "error"}},
                POINT,
            ]
        ),
    ],
}
IN_CHAT = {
    **THINKING,
    "max_completion_tokens": 5000,
    "tools": [{"function": {"name": "search", "description": "Finds.", "parameters": {"type": "object"}}, **MARK}],
    "tool_choice": {"type": "function", "function": {"name": "search"}},
    "messages": [
        {"role": "system", "content": "Rules", **MARK},
        *user(
            [
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,aW1n"}},
                {"type": "file", "file": {"file_data": "data:application/pdf;base64,cGRm"}},
            ]
        ),
        {
            "role": "assistant",
            "tool_calls": [{"id": i, "function": {"name": "search", "arguments": '{"q": 1}'}} for i in "ab"],
        },
        {"role": "tool", "tool_call_id": "a", "content": '{"n":2}'},
        {"role": "tool", "tool_call_id": "b", "content": "", "is_error": True, **MARK},
    ],
}
both = pytest.mark.parametrize(("api", "body"), [(CONVERSE, IN_CONVERSE), (CHAT, IN_CHAT)], ids=["converse", "chat"])


@both
def test_a_request_reads_as_its_messages_twin_and_is_left_as_it_was(api, body):
    before = copy.deepcopy(body)
    assert api.read_request(body) == MESSAGES
    changed = api.read_request(api.change_request(body, {"max_tokens": 3000, "tool_choice": {"type": "none"}}))
    assert (changed["max_tokens"], body) == (3000, before)
    if api is CHAT:
        assert changed["tool_choice"] == {"type": "none"}
    else:
        assert "tool_choice" not in changed and changed["messages"][-1]["content"][-1]["text"] == WRAP_UP_WORDS


def feed(reader, chunk):
    for frame in reader.split(chunk):
        reader.read(frame)


def damaged(value):
    """`value` with some of its parts swapped for nonsense."""
    nonsense = st.sampled_from([None, 1, "x", [], {}, [None], [[]], True])
    if isinstance(value, dict):
        whole = st.fixed_dictionaries({name: damaged(part) for name, part in value.items()})
    else:
        whole = st.tuples(*map(damaged, value)).map(list) if isinstance(value, list) else st.just(value)
    return st.integers(0, 9).flatmap(lambda roll: whole if roll < 9 else nonsense)


@both
@settings(max_examples=20)
@given(data=st.data())
def test_a_damaged_request_is_still_read(api, body, data):
    broken = {name: data.draw(damaged(part)) for name, part in body.items()}
    assert isinstance(api.read_request(broken)["messages"], list)


@pytest.mark.parametrize("size", [1, 7, 10**6])
@pytest.mark.parametrize(
    ("api", "path", "body"),
    [
        (CONVERSE, f"/model/{MODEL}/converse", {"messages": user([{"text": "Hi"}])}),
        (CHAT, "/chat/completions", {"model": MODEL, "messages": user(), "stream_options": {"include_usage": True}}),
        (RESPONSES, "/responses", {"model": MODEL, "input": "Hi"}),
    ],
    ids=["converse", "chat", "responses"],
)
def test_a_stream_split_anywhere_reads_as_the_plain_reply(api, path, body, size):
    content = ["世界 " * 9, Call("search", {"q": "é" * 40}, "a"), Call("lookup", id="b")]
    post = FakeClaude(Reply(content, input_tokens=900, output_tokens=70)).http_client().post
    plain = api.read_body(post(f"http://fake.invalid{path}", json=body).content)
    raw = post(f"http://fake.invalid{path}" + "-stream" * (api is CONVERSE), json=body | {"stream": True}).content
    early = []
    reader = api.stream_reader(early.append)
    for start in range(0, len(raw), size):
        feed(reader, raw[start : start + size])
    streamed = reader.reply()
    assert reader.ended and streamed.measured and early == plain.uses and len(early) == 2
    assert (streamed.message["content"], streamed.usages) == (plain.message["content"], plain.usages)
    assert (streamed.stop_reason, plain.usages[0].prompt, plain.usages[0].output) == ("tool_use", 900, 70)


@pytest.mark.parametrize(
    "cache",
    [
        {"prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300}},
        {"prompt_tokens_details": {"cached_tokens": 600, "cache_creation_tokens": 300}},
        {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300},
    ],
)
def test_each_relays_names_for_cached_tokens_are_read(cache):
    body = {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 5, **cache}}
    (usage,) = CHAT.read_body(json.dumps(body).encode()).usages
    assert (usage.input, usage.cache_read, usage.cache_write) == (100, 600, 300)


@pytest.mark.parametrize(
    ("prompt", "total"), [(1000, 1005), (100, 105), (100, 1005), (700, 705), (700, 1005), (100, None)]
)
def test_fresh_input_is_found_whether_or_not_a_relays_prompt_tokens_has_the_cached_ones(prompt, total):
    cache = {"cached_tokens": 600, "cache_write_tokens": 300}
    usage = {"prompt_tokens": prompt, "completion_tokens": 5, "total_tokens": total, "prompt_tokens_details": cache}
    assert CHAT.read_body(json.dumps({"usage": usage}).encode()).usages[0].input == 100


IN_RESPONSES = {
    **THINKING,
    "max_output_tokens": 5000,
    "tools": [
        {"type": "function", "name": "search", "description": "Finds.", "parameters": {"type": "object"}, **MARK}
    ],
    "tool_choice": {"type": "function", "name": "search"},
    "input": [
        {"role": "developer", "content": [{"type": "input_text", "text": "Rules", **MARK}]},
        *user(
            [
                {"type": "input_image", "image_url": "data:image/png;base64,aW1n"},
                {"type": "input_file", "file_data": "data:application/pdf;base64,cGRm"},
            ]
        ),
        *({"type": "function_call", "call_id": i, "name": "search", "arguments": '{"q": 1}'} for i in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": '{"n":2}'},
        {"type": "function_call_output", "call_id": "b", "output": []},
    ],
}


def test_a_responses_request_reads_as_its_messages_twin_but_for_what_it_cannot_say():
    twin, before = copy.deepcopy(MESSAGES), copy.deepcopy(IN_RESPONSES)
    twin["messages"][-1]["content"][-1] = {"type": "tool_result", "tool_use_id": "b", "content": []}
    assert (RESPONSES.read_request(IN_RESPONSES), before) == (twin, IN_RESPONSES)


@settings(max_examples=30)
@given(damaged(IN_RESPONSES["input"]), damaged(IN_RESPONSES["tools"]))
def test_a_damaged_responses_request_is_still_read(items, tools):
    assert isinstance(RESPONSES.read_request({"input": items, "tools": tools})["messages"], list)


CALL = {"type": "function_call", "id": "fc", "call_id": "a", "name": "search", "arguments": '{"q": 1}'}
SAID = {"type": "message", "content": [{"type": "output_text", "text": "Hm."}]}
ADDED = {"type": "response.output_item.added", "output_index": 0, "item": CALL | {"arguments": ""}}
PIECE = {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": '{"q": 1}'}
DONE = {"type": "response.output_item.done", "output_index": 0, "item": CALL}


@pytest.mark.parametrize("before", [[], [ADDED], [DONE], [ADDED, DONE], [ADDED, PIECE], [ADDED, PIECE, DONE]])
@pytest.mark.parametrize("last", ["response.completed", "response.done"])
def test_a_responses_stream_reads_the_same_whichever_events_a_relay_leaves_out(before, last):
    whole = {"id": "r", "model": MODEL, "output": [SAID, CALL], "usage": {"input_tokens": 9, "output_tokens": 3}}
    reader = RESPONSES.stream_reader(lambda use: None)
    for event in [*before, {"type": last, "response": whole}]:
        feed(reader, b"data: %b\n\n" % json.dumps(event).encode())
    reply = reader.reply()
    assert [(use.id, use.name, use.input) for use in reply.uses] == [("a", "search", {"q": 1})]
    assert (reader.ended, reply.measured, reply.model, len(reply.text)) == (True, True, MODEL, 3)


def test_the_calls_of_a_chat_stream_may_interleave_or_share_a_number():
    def piece(index, arguments, **start):
        call = {"index": index, "function": {"name": start and "search", "arguments": arguments}, **start}
        return b"data: %b\r\n\r\n" % json.dumps({"choices": [{"delta": {"tool_calls": [call]}}]}).encode()

    reader = CHAT.stream_reader(lambda use: None)
    feed(
        reader,
        piece(0, '{"q"', id="a") + piece(1, '{"q": 2}', id="b") + piece(0, ": 1}") + piece(1, '{"q": 3}', id="c"),
    )
    feed(reader, b"data: [DONE]\r\n\r\n")
    assert [(use.id, use.input["q"]) for use in reader.reply().uses] == [("a", 1), ("b", 2), ("c", 3)]


@pytest.mark.parametrize("api", [CONVERSE, CHAT, RESPONSES], ids=["converse", "chat", "responses"])
def test_a_body_that_is_no_reply_is_not_taken_for_a_free_one(api):
    assert not any(api.read_body(raw).source for raw in (b"<html>", b"{}", b'{"status": "ok"}'))
