"""The report hides no failure: crashes, stops and failing tools, from instrumented programs."""

import re
from contextlib import suppress

import anthropic
import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.report.records import RELEASE_0_2, invoke, line, profiled, report, turn
from tests.support import agent, failing, params, result


def text_of(*args):
    outcome = invoke(*args)
    assert outcome.exit_code == 0, outcome.output
    return " ".join(outcome.stdout.split())


def deploy(version, crashes=0, at_turn=0, catches=False, handle=result, limits=None):
    """15 runs of three turns. Returns what the crashed ones were billed."""
    steps, wasted = [Call("search", {"page": 1}), Call("search", {"page": 2}), "Done."], 0
    for number in range(15):
        fake = FakeClaude([*steps[:at_turn], Fail(400)] if number < crashes else steps)
        with (
            suppress(anthropic.BadRequestError, LimitExceeded),
            otel_claude.run("support", labels={"version": version}, limits=limits),
            suppress(anthropic.BadRequestError if catches else ()),
        ):
            agent(fake.client(), handle)
        wasted += fake.usd if number < crashes else 0
    return wasted


@pytest.mark.parametrize("catches", [False, True])
@pytest.mark.parametrize("at_turn", [0, 2])
def test_a_deploy_that_crashes_a_third_of_its_runs_is_no_saving(at_turn, catches, path):
    otel_claude.instrument(record=path)
    deploy(1)
    wasted = deploy(2, crashes=5, at_turn=at_turn, catches=catches)
    found = report(path, "--compare", 1, 2)
    assert [(found[side]["runs"], found[side]["failed_runs"]) for side in ("before", "after")] == [(15, 0), (15, 5)]
    assert found["usd"] == pytest.approx(wasted / 10)
    assert [cause["cause"] for cause in found["causes"]] == ["failed_runs"] * bool(at_turn)
    error = "invalid_request_error" if catches else "BadRequestError"
    assert text_of(path, "--compare", 1, 2).startswith(
        f"5 of 15 runs failed in version=2 (33.3%), against 0 of 15 before: 5 by {error}."
    )
    gate = invoke(path, "--compare", 1, 2, "--fail-over", "30%")
    assert (gate.exit_code, "went from 0.0% to 33.3%" in gate.stderr) == (1, True)
    assert invoke(path, "--compare", 1, 2, "--fail-over", "40%").exit_code == 0
    assert invoke(path, "--compare", 2, 1, "--fail-over", "0%").exit_code == 0


def test_a_saving_by_stops_or_failing_tools_says_so(path):
    otel_claude.instrument(record=path)
    deploy(1)
    deploy(2, limits=Limits(turns=1))
    deploy(3, handle=failing)
    assert text_of(path, "--compare", 1, 2).startswith("15 of 15 runs were stopped in version=2 (100.0%), against 0 ")
    assert invoke(path, "--compare", 1, 2, "--fail-over", "10%").exit_code == 1
    assert text_of(path, "--compare", 1, 3).startswith("30 of 30 tool calls failed in version=3 (100.0%), against 0 ")


def test_a_deploy_whose_processes_are_killed_does_not_pass_the_gate(saved, tmp_path):
    runs = [line(f"a{n}", labels={"version": "1"}, turns=[turn()]) for n in range(4)]
    runs += [line(f"b{n}", labels={"version": "2"}, turns=[turn()], open=n > 0) for n in range(4)]
    path = saved(*runs)
    assert text_of(path, "--compare", 1, 2).startswith("3 of 4 runs have not ended in version=2 (75.0%), against 0 ")
    gate = invoke(path, "--compare", 1, 2, "--fail-over", "70%")
    assert (gate.exit_code, "went from 0.0% to 75.0%" in gate.stderr) == (1, True)
    assert invoke(path, "--compare", 2, 1, "--fail-over", "0%").exit_code == 0
    assert "0 runs failed, 0 stopped, 3 not ended" in text_of(path, "--html", tmp_path / "page.html")
    assert "3 not ended" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_saving_by_sub_agents_that_crash_says_so(path):
    otel_claude.instrument(record=path)
    for version, step in ((1, "Done."), (2, Fail(400))):
        with otel_claude.run("lead", labels={"version": version}):
            with suppress(anthropic.BadRequestError), otel_claude.run("researcher"):
                agent(FakeClaude(step).client())
            agent(FakeClaude().client())
    assert text_of(path, "--compare", 1, 2).startswith("1 of 1 runs had a sub-agent fail in version=2 (100.0%)")
    assert invoke(path, "--compare", 1, 2, "--fail-over", "10%").exit_code == 1


def test_a_rejected_turn_that_is_tried_again_is_not_blamed_on_the_prompt(saved):
    turns = [profiled({"system": 2000, "tool:search": 1000 * n}) for n in range(3)]
    retried = [turns[0], turn(0, input=0, output=0, error="overloaded_error"), *turns[1:]]
    path = saved(line("a", agent="a", turns=turns), line("b", agent="b", turns=retried))
    found = report(path, "--compare", "agent=a", "agent=b")
    assert (found["causes"], found["after"]["failed_runs"]) == ([], 0)


def test_crashed_runs_are_counted_and_listed_though_they_cost_nothing(path):
    otel_claude.instrument(record=path)
    deploy(1, crashes=5)
    with suppress(KeyError), otel_claude.run("buggy"):
        raise KeyError
    with suppress(LimitExceeded), otel_claude.run(limits=Limits(turns=0)):
        agent(FakeClaude().client())
    found = report(path, "--top", 2)
    assert (found["failed_runs"], found["errors"]) == (6, {"BadRequestError": 5, "KeyError": 1})
    assert [run["error"] for run in found["failed"]] == ["BadRequestError", "KeyError"]
    text = text_of(path)
    assert "6 runs failed, 1 stopped" in text
    assert re.search(r"Failed runs 5 by BadRequestError, 1 by KeyError .* buggy .* KeyError .*Stopped runs", text)
    assert report(RELEASE_0_2)["errors"] == {"BadRequestError": 1}


def test_each_reason_for_a_stop_has_a_row_however_cheap_its_runs(saved):
    dear = [line(f"d{n}", usd=5 + n, stopped_by="usd") for n in range(12)]
    path = saved(*dear, line("a", stopped_by="paused"), line("b", usd=1, stopped_by="turns"))
    assert [run["id"] for run in report(path, "--top", 4)["stopped"]] == ["d11", "d10", "b", "a"]


def test_the_failing_and_the_slowest_tool_are_shown_however_little_they_cost(saved, tmp_path):
    def call(name, outcome="ok", seconds=0.1):
        return {"name": name, "outcome": outcome, "at": 0, "timing": "exact", "seconds": seconds}

    dear = {f"tool:dear{n}": 1000 for n in range(10)}
    calls = [call(name[5:]) for name in dear] + [call("broken", "error"), call("slow", seconds=40), call("dull")]
    path = saved(line(turns=[profiled(dear)], tools=calls))
    invoke(path, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    for shown in (text_of(path), page.partition('id="tools"')[2].partition("</section>")[0]):
        assert [word in shown for word in ("broken", "slow", "and 1 more", "dull")] == [True, True, True, False]


@pytest.mark.parametrize(
    ("settings", "reason", "refused", "figures"),
    [
        ({"limits": Limits(turns=2)}, "turns", 3, r"made 2 turns\. Limits\(turns=2\)"),
        ({"limits": Limits(tool_calls=1)}, "tool_calls", 3, r"made 2 tool calls\. Limits\(tool_calls=1\)"),
        ({"limits": Limits(context_tokens=9000)}, "context_tokens", 2, r"about 10,\d+ tokens.*context_tokens=9000"),
        ({"limits": Limits(usd=0.08)}, "usd", 3, r"cap is \$0.08, of which \$0.063 is spent.* could take \$0.0"),
        ({"budgets": [Budget("day", usd=0.08)]}, "budget", 3, r"budget 'day' is \$0.08, of which \$0.063 is spent"),
    ],
)
def test_a_stopped_runs_timeline_has_the_limit_the_figure_and_the_turn(settings, reason, refused, figures, path):
    otel_claude.instrument(record=path, store="memory://", **settings)
    fake = FakeClaude(
        lambda request: Reply(Call("search", {"n": request.turn}), input_tokens=10_000, output_tokens=100)
    )
    with pytest.raises(LimitExceeded), otel_claude.run() as run:
        agent(fake.client())
    assert re.search(f"└ turn {refused} refused by {reason} .* Stops .*{figures}", text_of(path, "--run", run.id))


def test_a_reply_that_ran_into_the_cap_is_no_refused_turn(path):
    otel_claude.instrument(record=path, limits=Limits(usd=0.05))
    with pytest.raises(LimitExceeded), otel_claude.run() as run:
        FakeClaude(Reply(output_tokens=8000)).client().messages.create(**params(max_tokens=8000))
    assert re.search(r"├ turn 1 .* └ stop by usd .* Stops .*cap of \$0.05", text_of(path, "--run", run.id))


def test_one_tenants_figures_give_nothing_of_anothers_away(path):
    otel_claude.instrument(record=path)
    own, other = FakeClaude(Reply(input_tokens=100, output_tokens=10)), FakeClaude(Reply(input_tokens=77_000))
    with suppress(LimitExceeded), otel_claude.run("outer", tenant="acme", limits=Limits(usd=0.25)) as run:
        with otel_claude.run("inner", tenant="globex"):
            agent(other.client())
        agent(own.client())
        own.client().messages.create(**params(system="word " * 50_000))
    found = report(path, "--tenant", "acme")
    assert [found["usd"], found["p50_run_usd"], found["costliest"][0]["usd"]] == pytest.approx([own.usd] * 3)
    (outer,) = report(path, "--tenant", "acme", "--run", run.id)
    assert (outer["tokens"], [stop["reason"] for stop in outer["stops"]]) == (own.tokens, ["usd"])
    assert (outer["turns"][0]["spent_usd"], outer["turns"][0]["spent_tokens"]) == (0, 0)
    assert (outer["stops"][0]["used"], outer["stops"][0]["text"]) == (0, "")
    assert report(path, "--run", run.id)[0]["stops"][0]["used"] == pytest.approx(own.usd + other.usd)


@pytest.mark.parametrize(("runs", "suggestions"), [(1, 0), (19, 0), (20, 1)])
def test_no_limits_are_suggested_from_a_few_runs(runs, suggestions, saved):
    crashed = [line(f"x{n}", turns=[turn(error="api_error")]) for n in range(30)]
    path = saved(*crashed, *(line(str(n), turns=[turn()]) for n in range(runs)))
    assert len(report(path)["suggestions"]) == suggestions
    assert ("Limits(" in text_of(path)) == bool(suggestions)
