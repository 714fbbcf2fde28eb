"""One of several workers that share a store and an API. It also runs on an earlier release, given that on its path."""

import json
import sys

import anthropic

import otel_claude

store, api, task, *more = sys.argv[1:]
otel_claude.instrument(budgets=[otel_claude.Budget("all", usd=3, window="total")], store=store)
client = anthropic.Anthropic(base_url=api, api_key="x")


def request(text="Hello"):
    return {"model": "claude-sonnet-4-6", "max_tokens": 1024, "messages": [{"role": "user", "content": text}]}


def call(tenant, text="Hello"):
    with otel_claude.run(tenant=tenant):
        client.messages.create(**request(text))


match task:
    case "calls":
        for number in range(int(more[0])):
            call(f"tenant{number % 3}")
        print(json.dumps(otel_claude.balance("all").spent))
    case "until refused":
        print(json.dumps(otel_claude.__file__), flush=True)
        input()
        try:
            while True:
                call("acme")
        except otel_claude.LimitExceeded as stop:
            print(json.dumps([stop.reason, otel_claude.balance("all").spent]))
    case "hang":
        sys.modules["otel_claude.ledger.ledger"].LEASE_SECONDS = 1
        call("killed", "hang")
    case "create":
        with otel_claude.run(tenant="batches"):
            requests = [{"custom_id": str(number), "params": request()} for number in range(5)]
            print(json.dumps(client.messages.batches.create(requests=requests).id))
    case "read":
        print(len(list(client.messages.batches.results(more[0]))))
