"""A hook that no longer fits its library says so loudly, and takes no other down. Each integration is tried."""

import importlib
import logging

import pytest

import otel_claude
from otel_claude import hooks
from otel_claude.integrations import INTEGRATIONS, SUPPORTING
from otel_claude.testing import FakeClaude
from tests.support import params

pytestmark = pytest.mark.slow

NAMED = [one for one in INTEGRATIONS if one.name not in SUPPORTING]


class Removed:
    """A method that is gone from its class, though a base class may have one of that name."""

    def __get__(self, *_):
        raise AttributeError


def hooked(**settings):
    """Every attribute that `instrument()` wraps, with its owner."""
    otel_claude.instrument(**settings)
    found = list(hooks._applied)
    otel_claude.uninstrument()
    return found


@pytest.mark.parametrize("integration", NAMED, ids=lambda one: one.library)
def test_a_library_that_has_changed(integration, monkeypatch, caplog):
    pytest.importorskip(integration.library)
    if integration.name == "anthropic" and importlib.import_module("otel_claude.clients.anthropic").is_too_old():
        pytest.skip("this anthropic is caught at httpx")
    module, _, function = integration.attach.partition(":")
    everything = hooked()
    getattr(importlib.import_module(module, "otel_claude"), function)()
    ours = list(hooks._applied)
    hooks.remove_all()
    owner, name = next((owner, name) for owner, name in ours if name != "__init__")
    if isinstance(owner, type):
        monkeypatch.setattr(owner, name, Removed())
    else:
        monkeypatch.delattr(owner, name)

    still = hooked()

    (error,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]
    assert error.startswith(f"This version of {integration.library} cannot be hooked, as it lacks ")
    assert set(still) >= set(everything) - set(ours)
    if integration.name not in ("anthropic", "httpx"):
        otel_claude.instrument()
        with otel_claude.run() as run:
            (api := FakeClaude("Hello.")).client().messages.create(**params())
        assert run.usd == pytest.approx(api.usd)
