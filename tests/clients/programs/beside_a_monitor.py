"""Call through every client beside a monitoring library, which is started "first" or "last". It sends nothing out."""

import asyncio
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import anthropic
import boto3
import httpx
import openai
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_claude
from otel_claude.testing import FakeClaude
from tests.support import params, user


class Sentry:
    def start(self):
        import sentry_sdk

        self.envelopes = envelopes = []

        class Nowhere(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                envelopes.append(envelope)

        sentry_sdk.init(f"http://key@{os.environ['SINK']}/1", transport=Nowhere, traces_sample_rate=1)

    def has_seen_calls(self):
        import_module("sentry_sdk").flush()
        return any(b"http.client" in envelope.serialize() for envelope in self.envelopes)

    def stop(self):
        import_module("sentry_sdk").get_client().close()


class Datadog:
    libraries = ("anthropic", "asyncio", "botocore", "futures", "httpx", "openai")

    def start(self):
        import ddtrace
        from ddtrace.trace import TraceFilter, tracer

        self.spans = spans = []

        class Keep(TraceFilter):
            def process_trace(self, trace):
                spans.extend(trace)

        tracer.configure(trace_processors=[Keep()])
        ddtrace.patch(**dict.fromkeys(self.libraries, True))

    def has_seen_calls(self):
        return {"anthropic.request", "http.request"} <= {span.name for span in self.spans}

    def stop(self):
        for name in self.libraries:
            import_module(f"ddtrace.contrib.internal.{name}.patch").unpatch()


class Logfire:
    def start(self):
        import logfire

        self.exporter = InMemorySpanExporter()
        processor = SimpleSpanProcessor(self.exporter)
        logfire.configure(send_to_logfire=False, console=False, additional_span_processors=[processor])
        self.patches = logfire.instrument_anthropic(), logfire.instrument_openai()
        logfire.instrument_httpx(capture_all=True)

    def has_seen_calls(self):
        return "logfire.anthropic" in {span.instrumentation_scope.name for span in self.exporter.get_finished_spans()}

    def stop(self):
        for patch in self.patches:
            with patch:
                pass


class OpenTelemetry:
    libraries = (("httpx", "HTTPXClient"), ("botocore", "Botocore"), ("threading", "Threading"), ("asyncio", "Asyncio"))

    def start(self):
        self.exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        trace.set_tracer_provider(provider)
        for instrumentor in self._instrumentors():
            instrumentor.instrument()

    def has_seen_calls(self):
        scopes = {span.instrumentation_scope.name for span in self.exporter.get_finished_spans()}
        return "opentelemetry.instrumentation.httpx" in scopes

    def stop(self):
        for instrumentor in self._instrumentors():
            instrumentor.uninstrument()

    def _instrumentors(self):
        for library, name in self.libraries:
            yield getattr(import_module(f"opentelemetry.instrumentation.{library}"), f"{name}Instrumentor")()


def calls(url):
    def plain():
        anthropic.Anthropic(api_key="fake", base_url=url).messages.create(**params())

    def streamed():
        with anthropic.Anthropic(api_key="fake", base_url=url).messages.stream(**params()) as stream:
            stream.until_done()

    def chat():
        openai.OpenAI(api_key="fake", base_url=f"{url}/v1", max_retries=0).chat.completions.create(**params())

    def post():
        httpx.post(f"{url}/v1/messages", json=params())

    def bedrock():
        keys = {"aws_access_key_id": "fake", "aws_secret_access_key": "fake"}
        client = boto3.client("bedrock-runtime", region_name="us-east-1", endpoint_url=url, **keys)
        client.converse(modelId="global.anthropic.claude-sonnet-4-6", messages=user([{"text": "Hello"}]))

    async def async_plain():
        await asyncio.create_task(anthropic.AsyncAnthropic(api_key="fake", base_url=url).messages.create(**params()))

    async def async_post():
        async with httpx.AsyncClient() as client:
            await client.post(f"{url}/v1/messages", json=params())

    def in_pool():
        with ThreadPoolExecutor() as pool:
            pool.submit(post).result()

    def in_thread():
        errors = []
        threading.excepthook = lambda failure: errors.append(failure.exc_value)
        thread = threading.Thread(target=post)
        thread.start()
        thread.join()
        if errors:
            raise errors[0]

    in_loops = lambda: asyncio.run(async_plain()), lambda: asyncio.run(async_post())
    return plain, streamed, chat, post, bedrock, in_pool, in_thread, *in_loops


def trial():
    """For each call: its turns, the share of its bill that was charged, and whether an empty cap refused it."""
    outcomes = []
    with (api := FakeClaude()).serve() as url:
        for call in calls(url):
            before, is_refused = api.usd, False
            with otel_claude.run() as run:
                call()
            try:
                with otel_claude.run(limits=otel_claude.Limits(usd=0)):
                    call()
            except otel_claude.LimitExceeded:
                is_refused = True
            outcomes.append([run.turns, round(run.usd / (api.usd - before), 6), is_refused])
    return outcomes


monitor, order = globals()[sys.argv[1]](), sys.argv[2]
if order == "first":
    monitor.start()
otel_claude.instrument(limits=otel_claude.Limits(usd=1))
if order == "last":
    monitor.start()
beside, has_seen_calls = trial(), monitor.has_seen_calls()
otel_claude.instrument(limits=otel_claude.Limits(usd=2))
again = trial()
monitor.stop()
print(json.dumps([has_seen_calls, beside, again, trial()]))
