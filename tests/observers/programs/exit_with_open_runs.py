"""Leave 100 runs open at exit, under a provider that is set after instrument(), and print how many spans arrive."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

import otel_claude
from otel_claude.testing import Call, FakeClaude
from tests.support import TOOLS, params


class Count(SpanExporter):
    def __init__(self):
        self.names = []

    def export(self, spans):
        self.names += [span.name for span in spans]

    def shutdown(self):
        print([self.names.count(name) for name in ("invoke_agent", "execute_tool lookup")])


otel_claude.instrument()
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(Count()))
trace.set_tracer_provider(provider)
client = FakeClaude([Call("lookup")]).client()
for _ in range(100):
    client.messages.create(**params(tools=TOOLS))
