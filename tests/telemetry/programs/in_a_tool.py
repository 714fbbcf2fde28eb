"""Stay in a tool until a line comes. The arguments are what is left of the rate limit, and any port to share."""

import sys

from prometheus_client import REGISTRY

import otel_claude
from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import TOOLS, params
from tests.telemetry.traffic import rate_limit

remaining, *port = sys.argv[1:]
otel_claude.instrument(**{"prometheus_port": int(port[0])} if port else {"prometheus_registry": REGISTRY})
fake = FakeClaude(Reply(Call("search"), input_tokens=5, output_tokens=999), headers=rate_limit(remaining))
with otel_claude.run("support", tenant="acme"):
    fake.client().messages.create(**params(tools=TOOLS))
    sys.stdin.readline()
