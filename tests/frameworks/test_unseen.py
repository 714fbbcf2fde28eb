"""Real libraries whose calls we cannot see say so under a cap, and those that come close to it are seen."""

import asyncio

import pytest

import otel_claude
from otel_claude import Limits
from tests.support import MODEL, user

from .table import require

pytestmark = pytest.mark.slow


@pytest.fixture
def warnings(caplog):
    return lambda: [
        record.getMessage() for record in caplog.records if "no cap or budget can see" in record.getMessage()
    ]


def test_dspys_own_client(seen, serve, warnings, monkeypatch, tmp_path):
    require("dspy")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    import dspy

    seen.instrument(limits=Limits(usd=1))
    api, url = serve("Hello.")
    model = dspy.LM(f"anthropic/{MODEL}", api_base=f"{url}/v1", api_key="fake", cache=False)

    assert asyncio.run(model.acall("Hi")) == model("Hi") == ["Hello."]

    (warning,) = warnings()
    assert "DSPy" in warning
    assert (api.request_count, seen.cost()) == (2, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", [f"anthropic/{MODEL}", f"bedrock/global.anthropic.{MODEL}"])
def test_litellms_native_client_for_messages_is_capped(seen, serve, warnings, model, stream):
    require("litellm")
    import litellm

    seen.instrument(limits=Limits(usd=1))
    api, url = serve("Hello.")
    keys = {"api_key": "fake", "aws_region_name": "us-east-1"}

    async def ask():
        reply = await litellm.anthropic.messages.acreate(100, user(), model, api_base=url, stream=stream, **keys)
        if stream:
            assert b"Hello." in b"".join([chunk async for chunk in reply])

    asyncio.run(ask())
    with otel_claude.run(limits=Limits(usd=0)), pytest.raises(Exception, match="the run's cap"):
        asyncio.run(ask())

    assert (api.request_count, seen.cost(), warnings()) == (1, pytest.approx(api.usd), [])


def test_litellm_is_seen_over_aiohttp_except_by_its_provider_of_that_name(seen, serve, warnings):
    require("litellm")
    import litellm

    seen.instrument(limits=Limits(usd=1))
    api, url = serve("Hello.")

    async def main():
        await litellm.acompletion(f"anthropic/{MODEL}", user(), api_base=url)
        assert (seen.cost(), warnings()) == (pytest.approx(api.usd), [])
        await litellm.acompletion(f"aiohttp_openai/{MODEL}", user(), api_base=f"{url}/v1")

    asyncio.run(main())

    (warning,) = warnings()
    assert "aiohttp" in warning


def test_the_agent_sdk_where_it_is_left_out(seen, serve, warnings):
    require("claude_agent_sdk")
    from .apps import agent_sdk_app

    seen.instrument(limits=Limits(usd=1), integrations=["anthropic"])
    _, url = serve("Hello.")

    assert agent_sdk_app.ask(url, [], "async") == "Hello."

    (warning,) = warnings()
    assert "Do not leave 'agent_sdk' out" in warning
    assert seen.cost() == 0
