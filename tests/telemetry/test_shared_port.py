"""Processes that share one Prometheus port show one total, whichever of them holds the port or leaves."""

import json
import os
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import otel_claude
from otel_claude.testing import FakeClaude
from tests.support import eventually, finish, free_port, params, start_program
from tests.telemetry.reading import requests_sent, scrape

PROGRAMS = Path(__file__).parent / "programs"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")]


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def sharer(tmp_path, port):
    with ExitStack() as stack:

        def start(**options):
            arguments = PROGRAMS / "port_sharer.py", json.dumps({"port": port, **options})
            process = stack.enter_context(start_program(*arguments, env={"TMPDIR": str(tmp_path)}))
            stack.callback(process.kill)
            return process

        yield start


def send(process, steps):
    print(steps, file=process.stdin, flush=True)


def tell(process, steps):
    send(process, steps)
    assert process.stdout.readline(), process.stderr.read()


def test_a_total_that_was_scraped_does_not_fall_when_the_holder_is_killed(sharer, port):
    """Prometheus would take the fall for a restart, and count everything again."""
    holder, heir = sharer(), sharer()
    tell(holder, "instrument call")
    tell(heir, "instrument call flush")
    assert requests_sent(f"http://127.0.0.1:{port}") == 2
    holder.kill()
    holder.wait()
    tell(heir, "flush")
    assert requests_sent(f"http://127.0.0.1:{port}") == 2


def test_a_worker_that_is_slow_to_bind_is_not_refused_the_port(sharer, port, tmp_path):
    slow, quick, binding = sharer(), sharer(), tmp_path / "binding"
    tell(quick, "warm_up")
    tell(slow, "delay_binding")
    send(slow, "instrument call flush")
    eventually(binding.exists, timeout=90)
    tell(quick, "instrument call flush")
    assert slow.stdout.readline(), slow.stderr.read()
    assert requests_sent(f"http://127.0.0.1:{port}") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only 127.0.0.1 is sure to exist")
def test_one_port_number_on_two_addresses_is_two_services(sharer, port):
    services = {host: sharer(host=host) for host in ("127.0.0.1", "127.0.0.2")}
    for process in services.values():
        tell(process, "instrument call")
        tell(process, "flush")
    assert [requests_sent(f"http://{host}:{port}") for host in services] == [1, 1]


def test_a_worker_that_leaves_hands_over_its_last_calls(sharer, port):
    holder, leaver = sharer(), sharer()
    tell(holder, "instrument")
    tell(leaver, "instrument call uninstrument")
    assert requests_sent(f"http://127.0.0.1:{port}") == 1
    finish(leaver)
    assert requests_sent(f"http://127.0.0.1:{port}") == 1
    assert "otel_claude_context_used_ratio" in scrape(f"http://127.0.0.1:{port}")
    tell(holder, "skip_four_minutes")
    assert "otel_claude_context_used_ratio" not in scrape(f"http://127.0.0.1:{port}")


def test_a_worker_that_leaves_and_comes_back_is_counted_once(sharer, port):
    holder, comer = sharer(), sharer(own_registry=True)
    tell(holder, "instrument call")
    for calls in (2, 3, 4):
        tell(comer, "instrument")
        assert requests_sent(f"http://127.0.0.1:{port}") == calls - 1
        tell(comer, "call uninstrument")
        values = scrape(f"http://127.0.0.1:{port}")
        assert values["otel_claude_attempts_total"] == values["gen_ai_invoke_agent_duration_seconds_count"] == [calls]


def test_a_sum_of_dollars_is_the_same_in_whatever_order_its_workers_leave(sharer, port):
    """A fall in the last digit is a restart to Prometheus."""
    workers = [sharer(usd=usd) for usd in (0.1, 0.2, 0.3)]
    for worker in workers:
        tell(worker, "instrument call flush")
    for leaver in (2, 1):
        assert scrape(f"http://127.0.0.1:{port}")["otel_claude_cost_usd_total"] == [0.6]
        tell(workers[leaver], "uninstrument")
    assert scrape(f"http://127.0.0.1:{port}")["otel_claude_cost_usd_total"] == [0.6]


def test_the_shared_files_never_look_old_to_a_cleaner_of_temporary_files(sharer, tmp_path):
    process = sharer()
    tell(process, "instrument call flush")
    files = list(tmp_path.glob("otel-claude-*/*/*"))
    for path in files:
        os.utime(path, (0, 0))
    tell(process, "flush")
    assert files
    assert all(path.stat().st_mtime > time.time() - 3600 for path in files)


def test_a_port_that_another_program_holds_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        for _ in range(2):  # the first try must not pass for a worker that holds it
            with pytest.raises(OSError, match=f"prometheus_port: cannot listen on 127.0.0.1:{port}"):
                otel_claude.instrument(prometheus_port=port)


def test_totals_outlast_a_move_to_another_port_whether_or_not_it_fails(port, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    otel_claude.instrument(prometheus_port=port)
    FakeClaude().client().messages.create(**params())
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(OSError, match="cannot listen"):
        otel_claude.instrument(prometheus_port=other.getsockname()[1])
    assert requests_sent(f"http://127.0.0.1:{port}") == 1
    otel_claude.instrument(prometheus_port=(new := free_port()))
    assert requests_sent(f"http://127.0.0.1:{new}") == 1
