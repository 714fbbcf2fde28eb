"""Ways to write a record by hand, and to run the command on one."""

import json
from collections import Counter

from typer.testing import CliRunner

from otel_claude.cli import app
from tests.support import ROOT

FORMAT_1 = ROOT / "tests" / "report" / "samples" / "runs-format-1.jsonl"
RELEASE_0_2 = FORMAT_1.with_name("runs-0.2.jsonl")  # as 9c6f391 wrote it, up to a kill
TEXT = FORMAT_1.read_text(encoding="utf-8")
LINES = TEXT.splitlines()


def invoke(*args, **options):
    return CliRunner().invoke(app, ["report", *map(str, args)], env={"COLUMNS": "100"}, **options)


def report(*args, **options):
    outcome = invoke(*args, "--json", **options)
    assert outcome.exit_code == 0, outcome.output
    return json.loads(outcome.stdout)


def by_name(rows, field):
    return {row["name"]: row[field] for row in rows}


def line(id="a", **fields):
    return json.dumps({"v": 1, "id": id, "start": 1e9, "seconds": 1, "usd": 0, "tokens": 0} | fields)


def turn(usd=0.01, **fields):
    return {"at": 0, "seconds": 1, "model": "m", "usd": usd, "input": 1, "output": 1} | fields


def profiled(prompt, output=100, rate=1.0, price=3e-6, **fields):
    """A turn with sources. `price` is for a token of plain input, and `rate` the share of it that the prompt paid."""
    output_costs = {"assistant": output * 5 * price}
    costs = Counter({source: tokens * rate * price for source, tokens in prompt.items()})
    costs.update(output_costs)
    sizes = {"input": sum(prompt.values()), "output": output, "prompt": prompt}
    return turn(costs.total(), costs=costs, output_costs=output_costs, **sizes) | fields
