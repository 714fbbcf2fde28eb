"""The real Claude Code, which the Agent SDK's package has, under `otel-claude run`."""

import hashlib
import hmac
import importlib.util
import json
import re
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

import otel_claude
from otel_claude.testing import Call, Fail, Reply
from tests.frameworks.scripts import rounds_in
from tests.frameworks.table import require
from tests.servers import otlp_http
from tests.support import MODEL, params

pytestmark = pytest.mark.slow

AWS = {"AWS_ACCESS_KEY_ID": "FAKEKEY", "AWS_SECRET_ACCESS_KEY": "fake", "AWS_REGION": "eu-west-1"}


@pytest.fixture
def cli():
    require("claude_agent_sdk")
    return Path(importlib.util.find_spec("claude_agent_sdk").origin).parent / "_bundled/claude"


@pytest.fixture
def claude(cli, shell):
    def claude(*arguments, usd="5", model=MODEL, before=()):
        asked = "-p", "Fix the failing tests", "--model", model, "--allowedTools", "Bash,Agent"
        return shell.run("--usd", usd, *before, "--", cli, *arguments, *asked)

    return claude


def echo(number):
    return Call("Bash", {"command": f"echo {number}"})


def one_tool(request):
    return "Done." if rounds_in(request) or not request.tools else echo(0)


def delegating(sub_agent, background=False):
    def script(request):
        if "SUBTASK" in json.dumps(request.messages[0]):
            return sub_agent(request)
        task = {"description": "Look", "subagent_type": "general-purpose", "run_in_background": background}
        calls = [Call("Agent", task | {"prompt": f"SUBTASK {'I' * n}"}, f"toolu_{n}") for n in (1, 2, 3)]
        return "Done." if rounds_in(request) else calls

    return script


def write_settings(path, **values):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values))


def test_a_runaway_stops_within_its_cap_with_one_message(claude, shell):
    api = shell.serve(lambda request: Reply(echo(rounds_in(request)), output_tokens=3000))

    done = claude(usd="0.5")

    assert (done.returncode, done.stdout.count("Raise --usd"), done.stderr.count("\n")) == (124, 1, 1), done
    assert 0.25 < api.usd <= 0.5
    assert shell.recorded()["usd"] == pytest.approx(api.usd)


def test_a_loop_is_stopped_though_each_result_has_a_new_count_of_tokens(claude, shell):
    api = shell.serve([echo(0)] * 10 + ["Done."])
    shell.env["OTEL_CLAUDE_LIMITS_STALLED_ROUNDS"] = "3"

    done = claude()

    assert (done.returncode, api.request_count) == (124, 5)
    assert "OTEL_CLAUDE_LIMITS_STALLED_ROUNDS (3)" in done.stdout


@pytest.mark.parametrize("background", [False, True])
def test_sub_agents_are_billed_and_nested_in_the_calls_that_started_them(background, claude, shell):
    def sub_agent(request):
        rounds = len(re.search("SUBTASK (I+)", json.dumps(request.messages[0]))[1])
        return "Found." if rounds_in(request) >= rounds else echo(rounds_in(request))

    api = shell.serve(delegating(sub_agent, background))

    with otlp_http() as (url, received):
        shell.env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{url}/v1/traces"
        done = claude()

    assert (done.returncode, shell.recorded()["usd"]) == (0, pytest.approx(api.usd)), done
    assert len({span.trace_id for span in received.spans}) == 1
    calls = [span for span in received.spans if span.name == "execute_tool Agent"]
    assert len(calls) == 3
    for call in calls:
        rounds = int(re.search(r"toolu_(\d)", str(call.attributes))[1])
        inside = [span.name.split()[0] for span in received.spans if span.parent_span_id == call.span_id]
        assert sorted(inside) == ["chat"] * (rounds + 1) + ["execute_tool"] * rounds


def test_sub_agents_that_write_at_length_stay_within_the_cap(claude, shell):
    api = shell.serve(delegating(lambda _: Reply(output_tokens=30_000, tokens_per_second=6000)))

    assert claude(usd="0.6").returncode == 124

    assert 0.3 < api.usd <= 0.62


def test_a_subscription_is_capped_at_list_prices_and_marked(claude, shell):
    api, store = shell.serve(one_tool), f"sqlite://{shell.home}/ledger.db"
    del shell.env["ANTHROPIC_API_KEY"]
    shell.env["CLAUDE_CODE_OAUTH_TOKEN"] = "sk-ant-oat01-fake"

    done = claude(before=("--store", store))

    assert (done.returncode, "a subscription is not billed" in done.stderr) == (0, True), done
    assert "oauth" in api.requests[0].headers["anthropic-beta"]
    otel_claude.instrument(store=store)
    (row,) = otel_claude.spend(by="provider")
    assert (row["provider"], row["usd"]) == ("subscription", pytest.approx(api.usd))


@pytest.mark.parametrize("file", [".claude/settings.json", ".claude/settings.local.json", ".claude.json", "own.json"])
def test_an_address_in_its_settings_becomes_the_upstream(file, claude, shell):
    unused, relay = shell.serve(), shell.serve(one_tool, variable=None)
    write_settings(shell.home / "own.json", env={"ANTHROPIC_CUSTOM_HEADERS": "x-own: 1"})
    write_settings(shell.home / file, env={"ANTHROPIC_BASE_URL": relay.url, "ANTHROPIC_CUSTOM_HEADERS": "x-own: 1"})

    done = claude("--settings", "own.json")

    assert (done.stdout, unused.request_count, relay.requests[0].headers["x-own"]) == ("Done.\n", 0, "1")
    assert shell.recorded()["usd"] == pytest.approx(relay.usd)
    assert not list(shell.home.glob(".otel-claude-*"))


def test_settings_that_it_is_told_to_leave_out_are_left_out(claude, shell):
    api = shell.serve(one_tool)
    write_settings(shell.home / ".claude/settings.json", env={"ANTHROPIC_BASE_URL": shell.closed_port})

    assert claude("--setting-sources", "local").stdout == "Done.\n"

    assert shell.recorded()["usd"] == pytest.approx(api.usd)


def test_one_that_a_script_starts_is_refused_if_its_settings_would_lead_it_round(cli, shell):
    api = shell.serve()
    write_settings(shell.home / ".claude/settings.json", env={"ANTHROPIC_BASE_URL": api.url})

    done = shell.run("--usd", "5", "--", "sh", "-c", '"$0" -p Hello', cli)

    assert (done.returncode, api.request_count) == (124, 0)
    assert "settings.json sets ANTHROPIC_BASE_URL" in done.stdout


def test_one_that_its_bash_tool_starts_is_counted_though_its_settings_have_an_address(cli, claude, shell):
    def script(request):
        if "INNER" in json.dumps(request.messages[0]) or rounds_in(request):
            return "Done."
        return Call("Bash", {"command": f"echo $OWN; {cli} -p INNER"})

    relay = shell.serve(script, variable=None)
    write_settings(shell.home / ".claude/settings.json", env={"ANTHROPIC_BASE_URL": relay.url})
    (shell.home / "own.sh").write_text("export OWN=kept\n")
    shell.env["CLAUDE_ENV_FILE"] = str(shell.home / "own.sh")

    claude()

    assert "kept\\nDone." in json.dumps(relay.requests[-1].results)
    assert (relay.request_count, shell.recorded()["usd"]) == (3, pytest.approx(relay.usd))
    assert not list(shell.home.glob(".otel-claude-*"))


def test_it_does_not_start_under_a_cap_that_it_would_pass(claude, shell):
    shell.env["ANTHROPIC_UNIX_SOCKET"] = str(shell.home / "socket")

    done = claude()

    assert (done.returncode, done.stdout, "cannot be capped" in done.stderr) == (125, "", True)


def is_signed(request, service):
    """Signature Version 4, checked as AWS does, with no help from botocore."""
    found = re.fullmatch(
        r"AWS4-HMAC-SHA256 Credential=FAKEKEY/(\S+), SignedHeaders=(\S+), Signature=(\w+)",
        request.headers.get("authorization", ""),
    )
    if found is None or not found[1].endswith(f"/eu-west-1/{service}/aws4_request") or "host" not in found[2]:
        return False
    scope, names, signature = found.groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    query = "beta=true" if request.path.endswith("/v1/messages") else ""
    digest = hashlib.sha256(request.raw).hexdigest()
    canonical = "\n".join(("POST", quote(request.path), query, headers, names, digest))
    key = b"AWS4fake"
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    text = (
        f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    )
    return signature == hmac.digest(key, text.encode(), "sha256").hex()


@pytest.mark.parametrize("in_settings", [False, True])
def test_bedrock_is_signed_for_its_own_host_and_for_the_body_as_it_leaves(in_settings, claude, shell):
    api = shell.serve(lambda request: one_tool(request) if is_signed(request, "bedrock") else Fail(403), variable=None)
    variables = AWS | {
        "CLAUDE_CODE_USE_BEDROCK": "1",
        "MAX_THINKING_TOKENS": "0",
        "ANTHROPIC_BEDROCK_BASE_URL": api.url,
    }
    write_settings(shell.home / ".claude/settings.json", env=variables if in_settings else {})
    shell.env |= {} if in_settings else variables

    done = claude(usd="0.4", model="eu.anthropic.claude-sonnet-4-5-20250929-v1:0")

    assert (done.returncode, done.stdout) == (0, "Done.\n"), done
    assert api.requests[-1].body["max_tokens"] < 32_000  # which it asks for
    assert shell.recorded()["usd"] == pytest.approx(api.usd)


def test_a_client_that_has_signed_for_the_gateway_is_signed_again(shell):
    require("boto3")
    api = shell.serve(
        lambda request: "Done." if is_signed(request, "bedrock") else Fail(403), "ANTHROPIC_BEDROCK_BASE_URL"
    )
    shell.env |= AWS
    call = f"import anthropic; anthropic.AnthropicBedrock().messages.create(**{params(model=f'anthropic.{MODEL}')})"

    done = shell.run("--usd", "1", "--", sys.executable, "-c", call)

    assert (done.returncode, len(shell.recorded()["turns"]), api.request_count) == (0, 1, 1), done.stderr


@pytest.mark.parametrize(
    ("name", "variable", "service"),
    [
        ("MANTLE", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "bedrock-mantle"),
        ("ANTHROPIC_AWS", "ANTHROPIC_AWS_BASE_URL", "aws-external-anthropic"),
    ],
)
def test_the_other_apis_of_aws_are_signed_too(name, variable, service, claude, shell):
    api = shell.serve(lambda request: one_tool(request) if is_signed(request, service) else Fail(403), variable)
    shell.env |= AWS | {f"CLAUDE_CODE_USE_{name}": "1", "ANTHROPIC_AWS_WORKSPACE_ID": "wrkspc_1"}

    done = claude(model=f"anthropic.{MODEL}" if name == "MANTLE" else MODEL)

    assert (done.stdout, shell.recorded()["usd"]) == ("Done.\n", pytest.approx(api.usd)), done


@pytest.mark.parametrize(
    ("name", "variables", "header"),
    [
        ("BEDROCK", AWS | {"AWS_BEARER_TOKEN_BEDROCK": "token"}, ("authorization", "Bearer token")),
        ("FOUNDRY", {"ANTHROPIC_FOUNDRY_API_KEY": "token"}, ("x-api-key", "token")),
        (
            "VERTEX",
            {
                "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
                "ANTHROPIC_CUSTOM_HEADERS": "Authorization: Bearer token",
                "ANTHROPIC_VERTEX_PROJECT_ID": "project",
                "CLOUD_ML_REGION": "global",
                "METADATA_SERVER_DETECTION": "none",
            },
            ("authorization", "Bearer token"),
        ),
    ],
)
def test_a_clouds_key_passes_through_and_a_runaway_there_is_stopped(name, variables, header, claude, shell):
    def script(request):
        return Reply(echo(rounds_in(request)), output_tokens=5000) if request.tools else "Yes."

    api = shell.serve(script, f"ANTHROPIC_{name}_BASE_URL")
    shell.env |= variables | {f"CLAUDE_CODE_USE_{name}": "1"}

    done = claude(usd="0.5", model=f"global.anthropic.{MODEL}" if name == "BEDROCK" else MODEL)

    assert (done.returncode, "Raise --usd" in done.stdout) == (124, True), done
    assert header in api.requests[-1].headers.items()
    assert 0.25 < api.usd <= 0.5
    assert shell.recorded()["usd"] == pytest.approx(api.usd)
