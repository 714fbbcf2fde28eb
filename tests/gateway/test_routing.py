"""Where requests would go by default. No gateway is started, since these are the real addresses."""

import json
from types import SimpleNamespace

import pytest

from otel_claude.clients.gateway import claude_code
from otel_claude.clients.gateway.upstreams import Unroutable, upstreams_of, without_proxy

BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1", "AWS_BEARER_TOKEN_BEDROCK": "fake"}
VERTEX = {"CLAUDE_CODE_USE_VERTEX": "true"}
FOUNDRY = {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "shop"}


@pytest.fixture
def launch(tmp_path):
    def launch(**env):
        gateway = SimpleNamespace(open=lambda: "http://127.0.0.1:1/secret")
        return claude_code.route_claude_code(gateway, ["claude"], {"HOME": str(tmp_path), **env}, tmp_path)

    return launch


@pytest.mark.parametrize(
    ("env", "name", "path", "before"),
    [
        ({}, "anthropic", "/v1/messages?beta=true", "https://api.anthropic.com"),
        ({}, "anthropic", "/messages", "https://api.anthropic.com/v1"),
        ({"ANTHROPIC_BASE_URL": "https://relay.test/api/"}, "litellm", "/v1/messages", "https://relay.test/api"),
        (BEDROCK, "bedrock", "/model/m/invoke", "https://bedrock-runtime.eu-west-1.amazonaws.com"),
        (BEDROCK, "bedrock", "/inference-profiles", "https://bedrock.eu-west-1.amazonaws.com"),
        (VERTEX, "vertex", "/projects/p/locations/us-east5/m", "https://us-east5-aiplatform.googleapis.com/v1"),
        (VERTEX, "vertex", "/projects/p/locations/eu/m", "https://aiplatform.eu.rep.googleapis.com/v1"),
        (VERTEX, "vertex", "/projects/p/locations/global/m", "https://aiplatform.googleapis.com/v1"),
        (VERTEX, "vertex", "/projects/p/locations/other.test#/m", "https://aiplatform.googleapis.com/v1"),
        (FOUNDRY, "foundry", "/v1/messages", "https://shop.services.ai.azure.com/anthropic"),
    ],
)
def test_the_upstream_is_where_the_program_would_have_gone(env, name, path, before):
    assert upstreams_of(env)[name].url(path, {}) == before + path


def test_a_client_that_signs_for_itself_keeps_its_region():
    signed = {"authorization": "AWS4-HMAC-SHA256 Credential=KEY/20270104/ap-south-1/bedrock/aws4_request, ..."}

    assert ".ap-south-1." in upstreams_of(BEDROCK)["bedrock"].url("/model/m/invoke", signed)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [({}, "127.0.0.1"), ({"no_proxy": "*"}, "*"), ({"NO_PROXY": "a, 127.0.0.1"}, "a, 127.0.0.1")],
)
def test_both_spellings_of_no_proxy_keep_what_they_had(given, wanted):
    assert without_proxy(given, "127.0.0.1") == {"NO_PROXY": wanted, "no_proxy": wanted}


def test_features_are_restored_only_where_claude_code_would_have_had_them(launch):
    assert launch().variables["ENABLE_TOOL_SEARCH"] == "true"
    for env in ({"ENABLE_TOOL_SEARCH": "false"}, {"ANTHROPIC_BASE_URL": "https://relay.test"}, VERTEX):
        assert "ENABLE_TOOL_SEARCH" not in launch(**env).variables


def test_an_address_that_an_administrator_has_set_is_not_overridden(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(claude_code, "_MANAGED_FOLDERS", {claude_code.sys.platform: tmp_path})
    (tmp_path / "managed-settings.json").write_text(json.dumps({"env": {"ANTHROPIC_BASE_URL": "https://relay.test"}}))

    with pytest.raises(Unroutable, match=r"managed-settings\.json sets ANTHROPIC_BASE_URL"):
        launch()


def test_a_proxy_that_the_gateway_cannot_use_is_named(launch):
    with pytest.raises(Unroutable, match="proxy"):
        launch(ALL_PROXY="socks5://127.0.0.1:1")
