"""`--html`, opened in Chromium."""

import json
import re
import shutil
from contextlib import suppress

import pytest
from playwright.sync_api import sync_playwright

import otel_claude
from otel_claude import LimitExceeded, Limits
from otel_claude.testing import Call, FakeClaude
from tests.report.records import FORMAT_1, invoke, line, profiled, turn
from tests.support import agent, failing, missing, result

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MOST_BYTES = 10_000_000


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or missing("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def written(tmp_path):
    def write(*args):
        outcome = invoke(*args, "--html", tmp_path / "report.html")
        assert outcome.exit_code == 0, outcome.output
        return tmp_path / "report.html"

    return write


@pytest.fixture
def opened(browser, written):
    """Opens the page with every run unfolded. It may log nothing, fetch nothing, and not scroll sideways."""
    context, complaints = browser.new_context(offline=True), []

    def open_page(*args):
        page, url = context.new_page(), written(*args).as_uri()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: request.url == url or complaints.append(request.url))
        page.goto(url)
        page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
        for width in (360, 768, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield open_page
    context.close()
    assert not complaints


def words(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def tips(page, chart, pattern):
    found = (re.search(pattern, tip) for tip in page.locator(f"{chart} rect title").all_text_contents())
    return [match[1] for match in found if match]


def amounts(page, selector):
    return [float(text.lstrip("<$")) for text in words(page, selector)]


@pytest.mark.slow
def test_the_page_has_the_totals_of_the_runs(opened, path):
    def script(request):
        calls = [Call(name, {"page": request.turn}) for name in ("search", "lookup")]
        return calls if request.turn < 4 else "Done."

    def handle(block):
        return result(block, f"{block.input} " + "text " * 20_000) if block.name == "search" else failing(block)

    otel_claude.instrument(record=path)
    fake, runs = FakeClaude(script), []
    for turns in (9, 3, 2):
        with suppress(LimitExceeded), otel_claude.run("support", limits=Limits(turns=turns)) as run:
            runs.append(run)
            agent(fake.client(), handle)
    page = opened(path)

    assert float(page.locator("#usd data").get_attribute("value")) == pytest.approx(fake.usd)
    assert words(page, "#usd, #runs") == [f"${fake.usd:.2f}", "3"]
    assert sum(amounts(page, "#sources td:nth-child(3)")) == pytest.approx(fake.usd, abs=0.05)
    assert sum(map(float, tips(page, "#over-time", r"\$(.*)"))) == pytest.approx(fake.usd, abs=0.02)
    search, lookup = (row.split() for row in words(page, "#tools tr")[1:])
    assert (search[:3], lookup[:3]) == (["search", "9", "0.0%"], ["lookup", "9", "100.0%"])
    assert search[-1] == f"${sum(run.costs['tool:search'] for run in runs):.2f}"
    savings = amounts(page, "#findings strong:has-text('$')")
    assert savings == sorted(savings, reverse=True)
    assert words(page, "#findings li div")[0] == "large_result search in 3 runs of support"

    assert amounts(page, "#costliest summary strong") == pytest.approx([run.usd for run in runs], abs=0.005)
    assert words(page, "#stopped summary .tag") == ["stopped by turns"] * 2
    costliest = page.locator("#costliest details").first
    assert costliest.locator("tr.turn").count() == runs[0].turns == 5
    growth = [int(tip.replace(",", "")) for tip in tips(costliest, "svg", r"search: (.*) tokens")]
    assert growth == pytest.approx([25_000, 50_000, 75_000, 100_000], rel=0.01)


@pytest.mark.slow
def test_a_record_of_format_1_makes_a_page(opened):
    page = opened(FORMAT_1)
    assert words(page, "#usd, #runs") == ["$0.0435", "5"]
    assert words(page, "#stopped summary .who") == ["restock acme stopped by stalled_rounds"]
    assert not page.locator("#sources").count()


@pytest.mark.slow
def test_a_comparison_leads_the_page(opened, saved):
    sizes = {"1": 1000, "2": 4000}
    before, after = (line(v, labels={"version": v}, turns=[profiled({"tool:search": n})]) for v, n in sizes.items())
    page = opened(saved(before, after), "--compare", 1, 2)
    assert words(page, "#comparison h2, #usd") == ["$0.0135", "The cost of a run rose by 200.0%"]
    assert words(page, "#comparison tr")[1] == "search tool 1,000 to 4,000 tokens in a prompt +$0.0090 +200.0%"


@pytest.mark.slow
def test_failures_are_counted_listed_and_lead_a_comparison(opened, saved):
    stop = {"reason": "turns", "at": 1, "refused": True, "text": "Stopped: the loop has made 1 turn."}
    path = saved(
        line("a", labels={"version": "1"}, turns=[turn()]),
        line("b", labels={"version": "2"}, turns=[turn()], stopped_by="turns", stops=[stop]),
        line("c", labels={"version": "2"}, error="KeyError"),
    )
    page = opened(path, "--compare", 1, 2)
    assert words(page, "#comparison h2")[0].startswith("1 of 2 runs failed in version=2 (50.0%)")
    assert words(page, "#failures, #failed .tag") == ["1", "KeyError"]
    assert words(page, "#stopped .found, #stopped tr.stop") == [stop["text"], "turn 2 refused by turns"]


@pytest.mark.slow
def test_a_long_run_keeps_its_costliest_step_and_long_names_stay_apart(opened, saved):
    names = [f"mcp__{'warehouse_' * 7}{ending}" for ending in ("read", "write")]
    prompt = {f"tool:{name}": 100 for name in names}
    turns = [profiled(prompt, at=n, price=1e-2 if n == 101 else 3e-5) for n in range(200)]
    tools = [{"name": names[n % 2], "outcome": "error" if n == 70 else "ok", "at": n + 0.5} for n in range(200)]
    page = opened(saved(line(turns=turns, tools=tools, seconds=200)))
    rows = words(page, ".timeline tr")
    assert len(rows) <= 120 and any(row.startswith("turn 102 ") for row in rows)
    assert sum(amounts(page, "tr:is(.turn, .gap) td:last-child")) == pytest.approx(7 + 199 * 0.021)
    assert words(page, "tr.failed") == [f"tool {names[0]} failed"]
    assert {row.split()[1] for row in words(page, "tr.tool")} == set(names)
    assert set(tips(page, "#costliest", "Turn 102 · (.*):")) == set(names)


@pytest.mark.slow
def test_a_bar_is_as_high_as_the_axis_says(opened, saved):
    runs = [line(name, agent=name, turns=[turn(usd)]) for name, usd in (("a", 3), ("b", 1))]
    page = opened(saved(*runs))
    middles = page.locator("#over-time line").evaluate_all("all => all.map(one => one.getBBox().y)")
    levels = dict(zip(page.locator("#over-time .level").all_text_contents(), middles, strict=True))
    edges = page.locator("#over-time rect").evaluate_all(
        "all => all.map(r => r.getBBox()).flatMap(b => [b.y + b.height, b.y])"
    )
    assert edges == pytest.approx([levels[usd] for usd in ("$0", "$3", "$3", "$4")], abs=0.1)


def run_named(odd, id, turns=2, **more):
    fields = dict.fromkeys(("agent", "tenant", "session", "trace_id", "stopped_by", "error"), odd)
    prompt = {f"tool:{n}{odd}": 100 for n in range(8)} | {"system": 9, "user": 9, "assistant": 9, odd: 9}
    fields["turns"] = [profiled(prompt, model=f"{n}{odd}", basis=odd, error=odd, at=n) for n in range(turns)]
    fields["tools"] = [{"name": odd, "outcome": "error", "timing": odd, "at": n} for n in range(turns)]
    fields["charges"] = [{"what": odd, "usd": 1, "at": 0}]
    fields["findings"] = [{"code": odd, "tool": odd, "cause": odd, "place": odd, "usd": 1}]
    return line(id + odd, labels={odd: odd}, **fields | more)


@pytest.mark.slow
def test_names_stay_text(opened, saved):
    odd = "\"'></title></svg><img src=x>{{7*7}}\u202e\x00&amp;" + "W" * 500
    page = opened(saved(run_named(odd, "a"), run_named(odd, "b", open=True)), "--tenant", odd)
    text = page.locator("body").text_content()
    assert not page.locator("img, script").count()
    assert "</svg><img src=x>{{7*7}}\\u202e\\x00&amp;" in text
    assert "\u202e" not in text


@pytest.mark.parametrize(
    "lines",
    [
        [],
        [line()],
        [line(seconds=0, turns=[turn(0, seconds=0, input=0, output=0)])],
        [line(turns=[turn(1e-9, prompt={"system": 0})])],
        [line("a", start=0, turns=[turn(at=-5)]), line("b", start=1e11, seconds=1e11, turns=[turn(1e15, at=1e11)])],
    ],
    ids=["empty", "no turns", "free", "tiny", "extremes"],
)
def test_any_record_makes_a_page(lines, saved, written):
    assert "Made by otel-claude" in written(saved(*lines)).read_text(encoding="utf-8")


def test_one_run_can_have_a_page_of_its_own(saved, written):
    page = written(saved(line("a", turns=[turn(1)]), line("b", turns=[turn(2)])), "--run", "b")
    assert "$2.00 in 1 run" in page.read_text(encoding="utf-8")


@pytest.mark.slow
def test_it_stays_small_for_100000_runs_of_which_the_worst_are_very_long(path, written):
    usual = json.dumps([profiled({"system": 900, "tool:search": 400})])
    with path.open("w") as file:
        for n in range(100_000 - 30):
            who = f'"id":"{n}","agent":"agent {n % 500}","tenant":"{n % 9000}","labels":{{"user":"{n}"}}'
            file.write(f'{{"v":1,{who},"start":{1e9 + n * 80},"seconds":1,"usd":0.01,"tokens":1,"turns":{usual}}}\n')
        for n in range(30):
            ending = {"stopped_by": "turns" if n % 3 == 1 else None, "open": n % 3 == 2}
            file.write(run_named("n" * 200, str(n), turns=300, usd=50 - n % 3, **ending) + "\n")
    page = written(path, "--top", 10_000)
    assert "in 100,000 runs" in page.read_text(encoding="utf-8")
    assert page.stat().st_size < MOST_BYTES


def test_it_never_overwrites_a_record_and_says_why_it_cannot_write(tmp_path):
    record = shutil.copy(FORMAT_1, tmp_path / "record")
    for page in (record, tmp_path / "yesterday.jsonl"):
        assert "would overwrite the record" in invoke("--html", page, record).stderr
    assert record.read_bytes() == FORMAT_1.read_bytes()
    assert "cannot write to" in invoke(record, "--html", tmp_path / "no" / "report.html").stderr
