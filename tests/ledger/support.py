"""What the ledger's tests share: a call of a known price, and a relay to stand before Redis."""

import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import anthropic
import pytest
from typer.testing import CliRunner

import otel_claude
from otel_claude import Budget, LimitExceeded
from otel_claude.cli import app
from otel_claude.testing import FakeClaude, Reply
from tests.support import params

PROGRAMS = Path(__file__).parent / "programs"
REPLY = Reply(input_tokens=5, output_tokens=999)
CALL = 0.015
ALL = Budget("all", usd=0.095, window="total")
"""Six calls fit, and no part of a seventh."""
NEEDS_REPORTS = pytest.mark.skipif(
    not list(Path(anthropic.__file__).parent.glob("resources/beta/organization/analytics/cost.py")),
    reason="this anthropic has no cost report",
)


def call(fake, name=None, **keys):
    with otel_claude.run(name, **keys):
        return fake.client().messages.create(**params())


def calls_until_refused(fake, **keys):
    for made in range(100):
        try:
            call(fake, **keys)
        except LimitExceeded:
            return made
    return None


def invoke(*args):
    return CliRunner().invoke(app, args, env={"COLUMNS": "100"})


def command(*args):
    """What it prints. It opens the store afresh, as another process would."""
    outcome = invoke(*args)
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout


class Unanswered:
    """A call that has its hold and waits for its reply, until the block ends."""

    def __init__(self):
        self._arrived, self._may_answer = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=call, args=[FakeClaude(self._answer)])

    def _answer(self, request):
        self._arrived.set()
        self._may_answer.wait()
        return REPLY

    def __enter__(self):
        self._thread.start()
        assert self._arrived.wait(30)

    def __exit__(self, *_):
        self._may_answer.set()
        self._thread.join()


class Relay:
    """Counts commands, delays them by `lag`, and loses the replies to those in `lose`. New connections go to `port`."""

    def __init__(self, port):
        self.port, self.trips, self.lose, self.lag = port, 0, (), 0
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=500)
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        is_lost = threading.Event()
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self.port)) as server:
            threading.Thread(target=self._answer, args=(server, client, is_lost), daemon=True).start()
            while request := client.recv(1 << 20):
                if request.startswith(b"*") and not any(word in request[:30] for word in (b"CLIENT", b"HELLO")):
                    self.trips += 1
                    if self.trips in self.lose:
                        is_lost.set()
                    time.sleep(self.lag)
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)

    def _answer(self, server, client, is_lost):
        with suppress(OSError):
            while (reply := server.recv(1 << 20)) and not is_lost.is_set():
                client.sendall(reply)
            client.shutdown(socket.SHUT_RDWR)
