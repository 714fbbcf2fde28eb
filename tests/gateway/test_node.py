"""A Node program on the official TypeScript SDK. `NODE_PATH` must lead to `@anthropic-ai/sdk`."""

import os
import shutil
from pathlib import Path

import pytest

from tests.frameworks.scripts import CAP, calling, runaway
from tests.frameworks.table import lacks

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("mode", ["plain", "stream"])]


@pytest.fixture
def bot(shell):
    node, modules = shutil.which("node"), os.environ.get("NODE_PATH", "")
    if node is None or not Path(modules, "@anthropic-ai/sdk").exists():
        lacks("Node with @anthropic-ai/sdk")
    shell.env["NODE_PATH"] = modules
    return node, Path(__file__).with_name("bot.js")


def test_it_is_billed_and_has_its_tools(mode, bot, shell):
    api = shell.serve(calling(["search"], ["search"]))

    done = shell.run("--usd", "5", "--", *bot, mode)

    run = shell.recorded()
    assert (done.returncode, done.stdout, run["usd"]) == (0, "Done.\n", pytest.approx(api.usd))
    assert [(tool["name"], tool["outcome"]) for tool in run["tools"]] == [("search", "ok")] * 2


def test_a_runaway_stops_within_its_cap(mode, bot, shell):
    api = shell.serve(runaway())

    done = shell.run("--usd", str(CAP), "--", *bot, mode)

    assert (done.returncode, done.stdout.count("Raise --usd")) == (124, 1)
    assert CAP / 2 < api.usd <= CAP
    assert shell.recorded()["usd"] == pytest.approx(api.usd)
