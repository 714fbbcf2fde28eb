import logging
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_claude

from .servers import RedisServer
from .support import Seen

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith(("OTEL_", "ANTHROPIC_", "PROMETHEUS_"))]:
    del os.environ[variable]

EXPORTER = InMemorySpanExporter()
PROVIDER = TracerProvider()
PROVIDER.add_span_processor(SimpleSpanProcessor(EXPORTER))
trace.set_tracer_provider(PROVIDER)


def pytest_itemcollected(item):
    if "redis_server" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def children_heed_signals():
    """A run in the background or under nohup ignores some signals. Children would inherit that, but not a handler."""
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGHUP") and signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def clean_slate(request, tmp_path, monkeypatch, caplog):
    """Each test starts uninstrumented with a state folder of its own, and fails if a fault was swallowed."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    caplog.set_level(logging.INFO, "otel_claude")
    EXPORTER.clear()
    yield
    otel_claude.uninstrument()
    if "provokes_faults" not in request.keywords:
        records = caplog.get_records("call") + caplog.get_records("teardown")
        assert not [
            r.getMessage() for r in records if "the call goes on" in r.msg or r.name.startswith("opentelemetry.")
        ]


@pytest.fixture
def seen():
    """Instrumented with the defaults. Call `seen.instrument(...)` for other settings."""
    return Seen(EXPORTER).instrument()


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(params=["memory", "sqlite", pytest.param("redis", marks=pytest.mark.slow)])
def store(request, tmp_path):
    """The URL of each kind of store."""
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return "memory://" if request.param == "memory" else f"sqlite://{tmp_path}/ledger.db"
