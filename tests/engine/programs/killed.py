"""Reads a stream under a budget for ever, and prints a line when it has had 200 events."""

import sys

import anthropic

import otel_claude
from otel_claude.ledger import ledger
from tests.support import params

store, url = sys.argv[1:]
ledger.LEASE_SECONDS = 2
otel_claude.instrument(budgets=[otel_claude.Budget("all", usd=20, window="total")], store=store)
client = anthropic.Anthropic(api_key="k", base_url=url)
for number, _ in enumerate(client.messages.create(**params(max_tokens=64_000, stream=True))):
    if number == 200:
        print(flush=True)
