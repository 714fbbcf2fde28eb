"""The profile of calls in Converse and Chat Completions, which reach the engine in the Messages shape."""

import httpx
import pytest

import otel_claude
from otel_claude.testing import Call, FakeClaude
from tests.support import MODEL

from .test_costs import MARKER, words


def chat(system, results):
    messages = [{"role": "system", "content": [{"type": "text", "text": system, **MARKER}]}]
    messages.append({"role": "user", "content": "Go."})
    for call_id, result in results:
        call = {"id": call_id, "type": "function", "function": {"name": "search", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return "/v1/chat/completions", {"model": MODEL, "max_tokens": 1024, "messages": messages}


def converse(system, results):
    messages = [{"role": "user", "content": [{"text": "Go."}]}]
    for call_id, result in results:
        call, answer = {"name": "search", "input": {}}, {"content": [{"text": result}]}
        messages.append({"role": "assistant", "content": [{"toolUse": {"toolUseId": call_id, **call}}]})
        messages.append({"role": "user", "content": [{"toolResult": {"toolUseId": call_id, **answer}}]})
    body = {"system": [{"text": system}, {"cachePoint": {"type": "default"}}], "messages": messages}
    body["toolConfig"] = {
        "tools": [{"toolSpec": {"name": "search", "description": "Finds.", "inputSchema": {"json": {}}}}]
    }
    return f"/model/global.anthropic.{MODEL}/converse", body


@pytest.mark.parametrize("form", [chat, converse])
def test_sources_and_a_miss_in_another_format(seen, form):
    fake, results = FakeClaude(lambda request: Call("search", id=f"call_{request.turn}")), []
    with otel_claude.run() as run, fake.http_client(httpx) as client:
        for turn in range(4):
            path, body = form(f"Version {turn // 3}. {words(4000)}", results)
            client.post(f"http://fake.invalid{path}", json=body).raise_for_status()
            results.append((f"call_{turn}", f"{turn} {words(4000)}"))
    assert sum(run.costs.values()) == pytest.approx(fake.usd)
    system, search = 5000 * (2 * 3.75 + 2 * 0.3) / 1e6, 6 * 5000 * 3 / 1e6
    assert (run.costs["system"], run.costs["tool:search"]) == pytest.approx((system, search), rel=0.05)
    assert [(miss.cause, miss.place, miss.turn) for miss in run.findings] == [("system_changed", "system[0]", 4)]
