"""The manual's code runs, its queries return data, its links lead somewhere, and its tables are current."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from otel_claude.observers.findings import FIXES
from tests import monitoring
from tests.docs.manual import blocks, run_python_of, shown_output
from tests.frameworks.table import require
from tests.support import ROOT, eventually, free_port
from tests.telemetry.traffic import traffic

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page.read_text(), language)]
    return pytest.mark.parametrize("page", pages, ids=[str(page.relative_to(ROOT)) for page in pages])


@pytest.mark.slow
@pages_with("python")
def test_a_pages_python_runs_and_prints_what_the_page_shows(page, localised, tmp_path):
    text = page.read_text()
    require(*re.findall(r"^from (langchain\w*)", text, re.MULTILINE))
    printed = run_python_of(text, localised, tmp_path)
    if shown := shown_output(text):
        assert printed == shown


@pytest.mark.slow
@pages_with("sh")
def test_a_pages_commands_run(page, localised, tmp_path, monkeypatch):
    """`make` and `pip` are run by CI itself, and Docker cannot be."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for signal in ("TRACES", "METRICS", "LOGS"):  # the launcher would send them to the usual port
        if any("opentelemetry-instrument" in block for block in blocks(page.read_text(), "sh")):
            monkeypatch.setenv(f"OTEL_{signal}_EXPORTER", "none")
    (tmp_path / "app.py").write_text(blocks((ROOT / "README.md").read_text(), "python")[0])
    run_python_of(page.read_text(), localised, tmp_path)  # it leaves the records and ledgers that the commands read
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for line in "".join(blocks(page.read_text(), "sh")).replace("\\\n", "").splitlines():
        if not re.match(r"(make|pip|docker) ", line):
            done = subprocess.run(localised(line), shell=True, cwd=tmp_path, input=b"y\n", capture_output=True)
            assert done.returncode == 0, (line, done.stdout, done.stderr)


@pytest.mark.slow
def test_every_query_returns_data(tmp_path):
    port = free_port()
    traffic(prometheus_port=port)
    with monitoring.prometheus(tmp_path, [("app", port)]) as prometheus:
        prometheus.wait_for_scrapes()
        traffic(prometheus_port=port)
        for query in [query for page in PAGES for query in blocks(page.read_text(), "promql")]:
            eventually(lambda query=query: any(value > 0 for _, value in prometheus.query(query)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_the_readme_leads_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]+)", PAGES[0].read_text())}
    assert set(PAGES[1:]) - linked == set()


def test_the_tables_are_current():
    spec = importlib.util.spec_from_file_location("generate", ROOT / "docs/generate.py")
    generate = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(generate)
    assert generate.PAGE.read_text() == generate.current_page(), "run `make generate`"
    findings = (ROOT / "docs/reference/costs.md").read_text().partition("## Findings")[2].partition("\n#")[0]
    listed = re.findall(r"\w+", " ".join(re.findall(r"^- (.*?):", findings, re.MULTILINE)))
    assert sorted(listed) == sorted(FIXES)
