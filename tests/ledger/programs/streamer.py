"""A worker that reads a long stream, at the time that it is given, until it is killed."""

import sys
import time

import anthropic
import time_machine

import otel_claude
from tests.support import params

store, api, now = sys.argv[1:]
time_machine.travel(float(now)).start()
otel_claude.instrument(budgets=[otel_claude.Budget("all", usd=1000, window="total")], store=store)
client, began = anthropic.Anthropic(base_url=api, api_key="ours"), None
with otel_claude.run(tenant="globex"):
    for _ in client.messages.create(**params(max_tokens=128_000, stream=True)):
        began = began or time.monotonic()
        if time.monotonic() - began > 3:
            print("Kill me.", flush=True)
