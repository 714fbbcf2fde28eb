import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest

from otel_claude.testing import FakeClaude
from tests.support import params

TELL_AND_WAIT = ["sh", "-c", 'echo "$ANTHROPIC_BASE_URL"; exec cat']


class Shell:
    """Runs `otel-claude run` with a bare environment, in which nothing can leave loopback."""

    def __init__(self, home, stack):
        self.home, self._stack = home, stack
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        self.closed_port = f"http://127.0.0.1:{closed.getsockname()[1]}"
        self.record = home / "runs.jsonl"
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
            "ANTHROPIC_API_KEY": "fake",
            "ANTHROPIC_BASE_URL": self.closed_port,
            "AWS_EC2_METADATA_DISABLED": "true",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "NO_PROXY": "127.0.0.1",
            "HTTP_PROXY": self.closed_port,
            "HTTPS_PROXY": self.closed_port,
            "HOME": str(home),
            "TMPDIR": str(home),
        }

    def serve(self, script="Done.", variable="ANTHROPIC_BASE_URL", **options):
        api = FakeClaude(script, **options)
        api.url = self._stack.enter_context(api.serve())
        if variable:
            self.env[variable] = api.url
        return api

    def start(self, *arguments, **options):
        command = [sys.executable, "-m", "otel_claude", "run", "--record", self.record, *arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(command, env=self.env, cwd=self.home, text=True, **pipes | options)
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process

    def run(self, *arguments):
        return finish(self.start(*arguments))

    def open(self, *options):
        """A gateway that stays until `finish`, and a client of it."""
        process = self.start(*options, "--", *TELL_AND_WAIT)
        url = process.stdout.readline().strip()
        client = httpx2.Client(base_url=url, headers={"x-api-key": "fake"}, trust_env=False, timeout=60)
        return process, self._stack.enter_context(client)

    def recorded(self):
        """The record's one run, with its parts joined."""
        parts = [json.loads(line) for line in self.record.read_text().splitlines()]
        assert len({part["id"] for part in parts}) == 1
        return parts[-1] | {key: [one for part in parts for one in part.get(key, ())] for key in ("turns", "tools")}


def finish(process):
    out, err = process.communicate(timeout=120)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def ask(client, **more):
    return client.post("/v1/messages", json=params(**more))


@pytest.fixture
def shell(tmp_path):
    with ExitStack() as stack:
        yield Shell(tmp_path, stack)
