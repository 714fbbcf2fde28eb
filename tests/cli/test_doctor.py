"""`otel-claude doctor`, in this environment and with packages that do not fit."""

import json
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import otel_claude
from otel_claude.cli import app

pytestmark = pytest.mark.slow  # it imports every framework that is installed


@pytest.fixture(autouse=True)
def hooks_come_off():
    yield
    otel_claude.instrument()


def doctor(*options):
    return CliRunner().invoke(app, ["doctor", *options])


def verdicts():
    result = doctor("--json")
    printed = json.loads(result.stdout)
    assert result.exit_code == (0 if printed["ok"] else 1)
    return printed["ok"], {one.pop("package"): one for one in printed["packages"]}


def test_it_lists_what_is_installed():
    is_sound, found = verdicts()

    assert is_sound
    assert (found["anthropic"]["version"], found["anthropic"]["status"]) == (version("anthropic"), "covered")
    assert (found["openai"]["status"], found["openai"]["integration"]) == ("covered", "httpx")
    assert all(one["version"] == version(package) for package, one in found.items())
    assert "Every hook fits." in doctor().stdout


def test_a_hook_that_does_not_fit_fails_it_and_what_is_built_on_it(monkeypatch):
    monkeypatch.delattr("botocore.endpoint.Endpoint._do_get_response")

    is_sound, found = verdicts()

    assert not is_sound
    assert [found[name]["status"] for name in ("botocore", "boto3", "anthropic")] == ["broken", "broken", "covered"]
    assert "botocore: it lacks botocore.endpoint.Endpoint._do_get_response." in doctor().stdout


def test_an_integration_that_is_left_out(monkeypatch):
    monkeypatch.setenv("OTEL_CLAUDE_INTEGRATIONS", "anthropic")

    is_sound, found = verdicts()

    assert is_sound
    assert [found[name]["status"] for name in ("anthropic", "httpx", "openai")] == ["covered", "left out", "left out"]


def test_a_package_that_has_lost_its_module_and_one_that_is_not_covered(tmp_path, monkeypatch):
    for package in ("aiobotocore", "dspy"):
        (info := tmp_path / f"{package}-99.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 99\n")
    (tmp_path / "dspy/clients/engines").mkdir(parents=True)
    (tmp_path / "dspy/clients/engines/lm15_engine.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "aiobotocore.endpoint", None)

    is_sound, found = verdicts()

    assert (is_sound, found["dspy"]["status"], found["aiobotocore"]["status"]) == (False, "not covered", "broken")
    assert "aiobotocore.endpoint cannot be imported" in found["aiobotocore"]["detail"]


def test_a_framework_is_no_better_covered_than_its_adapter_and_its_clients(tmp_path, monkeypatch):
    (info := tmp_path / "agno-99.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: agno\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert verdicts()[1]["agno"]["status"] == "calls only"
    monkeypatch.setenv("OTEL_CLAUDE_DISABLED_INTEGRATIONS", "httpx")
    found = verdicts()[1]
    frameworks = [name for name, one in found.items() if one["integration"] in ("langchain", "smolagents", "strands")]
    assert {found[name]["status"] for name in ("agno", *frameworks)} == {"left out"}


def test_it_warns_of_a_redis_that_may_evict_keys_or_is_down(redis_server, monkeypatch):
    monkeypatch.setenv("OTEL_CLAUDE_STORE", redis_server.url)
    assert json.loads(doctor("--json").stdout)["warnings"] == []
    redis_server.client.config_set("maxmemory-policy", "volatile-lru")
    assert "maxmemory-policy volatile-lru" in doctor().stdout
    redis_server.stop()
    assert "could not be checked" in doctor().stdout


def test_a_hook_that_carries_blocks_to_threads_is_listed_only_if_it_does_not_fit(monkeypatch):
    assert "anyio" not in verdicts()[1]
    otel_claude.instrument()
    otel_claude.uninstrument()
    monkeypatch.delattr("anyio.to_thread.run_sync")

    is_sound, found = verdicts()

    assert (is_sound, found["anyio"]["status"]) == (False, "broken")
