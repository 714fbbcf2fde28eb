"""Beside another instrumentation, in either order, calls work and our totals and caps are right."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from otel_claude.testing import FakeClaude
from tests.support import ROOT, finish, run_program

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).parent / "programs"
MONITORS = {
    "Sentry": "sentry_sdk",
    "Datadog": "ddtrace",
    "Logfire": "logfire",
    "OpenTelemetry": "opentelemetry.instrumentation.httpx",
}


def require(module):
    try:
        is_installed = importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        is_installed = False
    if not is_installed:
        (pytest.fail if os.environ.get("REQUIRE_PEERS") else pytest.skip)(f"{module} is not installed")


@pytest.mark.parametrize(
    "module", ["opentelemetry.instrumentation.genai.anthropic", "opentelemetry.instrumentation.anthropic"]
)
def test_beside_a_peer(module):
    require(module)
    assert run_program(PROGRAMS / "beside_a_peer.py", module) == [[1, 12, 8, 13]] * 2


@pytest.fixture
def offline(tmp_path):
    """A bare environment, in which all that a monitor would send goes to a server and a socket of the test's."""
    with FakeClaude().serve() as sink, socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        yield {
            "HOME": str(tmp_path),
            "PYTHONPATH": str(ROOT),
            "SINK": sink.removeprefix("http://"),
            "HTTP_PROXY": sink,
            "HTTPS_PROXY": sink,
            "NO_PROXY": "127.0.0.1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "DD_TRACE_AGENT_URL": sink,
            "DD_DOGSTATSD_URL": f"udp://127.0.0.1:{statsd.getsockname()[1]}",
            "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
            "DD_REMOTE_CONFIGURATION_ENABLED": "false",
            "DD_CRASHTRACKING_ENABLED": "false",
            "LOGFIRE_SEND_TO_LOGFIRE": "false",
        }


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("monitor", MONITORS)
def test_beside_a_monitor_and_after_it_is_taken_off(monitor, order, offline, tmp_path):
    require(MONITORS[monitor])
    command = [sys.executable, PROGRAMS / "beside_a_monitor.py", monitor, order]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    has_seen_calls, *trials = finish(subprocess.Popen(command, env=offline, cwd=tmp_path, text=True, **pipes))

    assert trials == [[[1, 1, True]] * 9] * 3
    assert has_seen_calls
