"""Each Python program in the manual and examples of each release still runs, with no change but its upgrade step."""

import re
import subprocess

import pytest

from tests.docs.manual import blocks, run_python_of
from tests.frameworks.table import require
from tests.support import ROOT, start_program

RELEASES = {"0.1": "ca66194", "0.2": "9c6f391", "0.3": "46ab975"}
UPGRADE_STEPS = {
    # The Agent SDK's requests are now held for their thinking budget, which on Haiku 4.5 does not fit in ten cents.
    ("0.2", "examples/agent_sdk.py"): ("    tools=[],\n", '    tools=[],\n    thinking={"type": "disabled"},\n'),
}

pytestmark = pytest.mark.slow


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8", check=True).stdout


def released(release, path):
    text = git("show", f"{RELEASES[release]}:{path}")
    if step := UPGRADE_STEPS.get((release, path)):
        return text.replace(*step)
    return text


try:
    FILES = {name: git("ls-tree", "-r", "--name-only", commit).splitlines() for name, commit in RELEASES.items()}
except (FileNotFoundError, subprocess.CalledProcessError):
    pytest.skip("this is not a git checkout with the releases in its history", allow_module_level=True)

PAGES = [
    (release, path)
    for release, paths in FILES.items()
    for path in paths
    if path.endswith(".md") and blocks(released(release, path), "python")
]


@pytest.mark.parametrize(("release", "page"), PAGES)
def test_a_released_pages_python_runs_from_top_to_bottom(release, page, localised, tmp_path):
    text = released(release, page)
    require(*re.findall(r"^from (langchain\w*)", text, re.MULTILINE))
    run_python_of(text, localised, tmp_path)


@pytest.fixture
def play(tmp_path, localised):
    """Runs a command among a release's examples, with a fake's address as the API's. Returns its output."""

    def play(release, *command):
        (tmp_path / "examples").mkdir()
        for path in FILES[release]:
            if path.startswith("examples/"):
                (tmp_path / path).write_text(released(release, path), encoding="utf-8")
        process = start_program(*command, cwd=tmp_path / "examples")
        try:
            out, err = process.communicate(timeout=150)
        finally:
            process.kill()
        assert process.returncode == 0, out + err
        assert "the call goes on" not in err
        return out

    return play


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("command", "says"),
    [
        (["plain_loop.py"], "It is raining in Lisbon."),
        (["sub_agent.py"], "stopped by usd"),
        (["support_agent.py"], "stopped by failed_rounds"),
        (["tenant_service.py"], "hobbyist: 429"),
        (["-m", "pytest", "test_your_limits.py"], "3 passed"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_released_example_does_what_it_did(play, release, command, says):
    assert says in play(release, *command)


@pytest.mark.parametrize(
    ("example", "package", "answer", "stop"),
    [
        ("agent_sdk.py", "claude_agent_sdk", "Order 1058 is at the depot.", "Raise Limits(usd=)"),
        ("langgraph_agent.py", "langchain_anthropic", "Order 1059 was lost, and has been refunded.", "Stopped by usd"),
    ],
    ids=["agent_sdk.py", "langgraph_agent.py"],
)
def test_a_released_example_of_a_framework_answers_and_is_stopped(play, example, package, answer, stop):
    require(package)
    out = play("0.2", example)
    assert answer in out
    assert stop in out
