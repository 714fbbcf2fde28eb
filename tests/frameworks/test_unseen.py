"""Real libraries whose calls we cannot see say so under a cap."""

import asyncio

import pytest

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


def test_litellms_native_client_for_messages(seen, serve, warnings):
    require("litellm")
    import litellm

    seen.instrument(limits=Limits(usd=1))
    api, url = serve("Hello.")

    asyncio.run(litellm.anthropic.messages.acreate(100, user(), f"anthropic/{MODEL}", api_base=url, api_key="fake"))

    (warning,) = warnings()
    assert "LiteLLM's native client" in warning
    assert (api.request_count, seen.cost()) == (1, 0)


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
    assert "Add 'agent_sdk'" in warning
    assert seen.cost() == 0
