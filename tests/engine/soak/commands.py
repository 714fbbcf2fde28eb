"""The gateway, in this process and as `otel-claude run`, and a client of it that no hook sees."""

import contextlib
import http.client
import json
from urllib.parse import urlsplit

from otel_claude.cli.run import Program
from otel_claude.clients.gateway.claude_code import route_other
from otel_claude.settings import checked_settings
from tests.clients.agents import Messages
from tests.gateway.conftest import Shell, finish
from tests.ledger.support import command
from tests.support import MODEL, eventually, params

from .api import COMMAND

_SETTINGS = checked_settings({})


class GatewayError(Exception):
    """An error in the API's shape, from the gateway or from beyond it."""


@contextlib.contextmanager
def gateway_to(upstream):
    """Its address. It serves the current run from this process, where its spans and its memory can be counted."""
    program = Program(_SETTINGS)
    try:
        yield route_other(program, [], {"ANTHROPIC_BASE_URL": upstream}, ()).variables["ANTHROPIC_BASE_URL"]
    finally:
        program.close().result(60)


@contextlib.contextmanager
def posted(url, request, stream):
    """The response, which is hung up on at the end."""
    address, body = urlsplit(url), json.dumps(request | {"model": MODEL, "stream": stream})
    with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=120)) as connection:
        connection.request("POST", f"{address.path}/v1/messages", body, {"content-type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                raise GatewayError(response.read().decode())
            yield response


def events_of(response):
    events = [json.loads(line[5:]) for line in response.read().splitlines() if line.startswith(b"data:")]
    if not events or events[-1]["type"] != "message_stop":
        raise GatewayError(events[-1:])
    return events


def send(url, request, stream):
    with posted(url, request, stream) as response:
        return Messages().join(events_of(response)) if stream else json.load(response)


def top(store, *labels):
    return json.loads(command("top", *labels, "--json", "--store", store))


class Command:
    """One `otel-claude run` that lasts for the whole soak, and shares its store and its budgets."""

    def __init__(self, folder, stack, upstream, store, budgets):
        self._shell, self._store = Shell(folder, stack), store
        self._shell.env["ANTHROPIC_BASE_URL"] = upstream
        config = folder / "settings.toml"
        table = '[[budgets]]\nname = "{0.name}"\nusd = {0.usd}\nwindow = "{0.window}"\nper = {1}\n'
        config.write_text("".join(table.format(budget, json.dumps(budget.per)) for budget in budgets))
        options = "--config", config, "--store", store, "--usd", "100000", "--tenant", COMMAND, "--label", "user=dan"
        self._process, client = self._shell.open(*options)
        self.url = str(client.base_url).rstrip("/")

    def stop(self):
        """As an operator would. Returns what it left."""
        [row] = eventually(lambda: top(self._store, f"tenant={COMMAND}"), timeout=60)
        command("pause", f"run_id={row['run_id']}", "--store", self._store)
        eventually(self._is_refused, timeout=60)
        done, run = finish(self._process), self._shell.recorded()
        return {"status": done.returncode, "said": done.stderr, "usd": run["usd"], "stopped by": run["stopped_by"]}

    def _is_refused(self):
        try:
            send(self.url, params(), False)
        except GatewayError as error:
            return "paused" in str(error)
        return False
