"""Our hooks beside other wrappers, hooks that do not fit, and copies of what we hook."""

import asyncio
import copy
import functools
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import botocore.endpoint
import httpx
import pytest
import wrapt

import otel_claude
from otel_claude import Budget, Limits
from otel_claude.testing import FakeClaude
from tests.support import params


def opaque(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def by_functools(function):
    return functools.wraps(function)(opaque(function))


def by_wrapt(function):
    return wrapt.FunctionWrapper(function, lambda original, _, args, kwargs: original(*args, **kwargs))


def post(api):
    """Returns the run of one call by plain httpx."""
    with api.serve() as url, otel_claude.run() as run:
        httpx.post(f"{url}/v1/messages", json=params()).raise_for_status()
    return run


@pytest.fixture
def originals(monkeypatch):
    """What a test wraps is put back."""
    from anthropic._base_client import SyncAPIClient

    places = [(httpx.Client, "send"), (SyncAPIClient, "request"), (SyncAPIClient, "_attempt_request")]
    for owner, name in places:
        monkeypatch.setattr(owner, name, vars(owner)[name])
    yield places
    otel_claude.uninstrument()


@pytest.mark.parametrize("wrap", [opaque, by_functools, by_wrapt])
@pytest.mark.parametrize("order", ["theirs ours", "ours theirs", "ours theirs ours", "ours theirs off ours"])
def test_beside_another_wrapper_each_call_counts_once(originals, seen, wrap, order):
    otel_claude.uninstrument()
    for step in order.split():
        if step == "ours":
            seen.instrument(limits=Limits(usd=1))
        elif step == "off":
            otel_claude.uninstrument()
        else:
            for owner, name in originals:
                setattr(owner, name, wrap(vars(owner)[name] if wrap is by_wrapt else getattr(owner, name)))
    api = FakeClaude("Hello.")

    assert post(api).turns == 1
    api.client().messages.create(**params())

    assert (seen.cost(), len(seen.chats)) == (pytest.approx(api.usd), 2)
    otel_claude.uninstrument()
    assert post(api).turns == 0


def test_a_library_that_takes_off_the_top_wrapper_takes_its_own(originals):
    plain = vars(httpx.Client)["send"]
    httpx.Client.send = by_wrapt(plain)
    otel_claude.instrument()

    httpx.Client.send = vars(httpx.Client)["send"].__wrapped__

    assert post(FakeClaude("Hello.")).turns == 1
    otel_claude.uninstrument()
    assert vars(httpx.Client)["send"] is plain


@pytest.fixture
def unfit_botocore(monkeypatch):
    monkeypatch.delattr(botocore.endpoint.Endpoint, "_do_get_response")


@pytest.mark.parametrize("cap", [{"limits": Limits(usd=1)}, {"budgets": [Budget("b", usd=1)], "store": "memory://"}])
def test_under_a_cap_a_client_that_does_not_fit_is_an_error_that_changes_nothing(unfit_botocore, cap):
    plain = vars(httpx.Client)["send"]

    with pytest.raises(RuntimeError, match=r"botocore.endpoint cannot be hooked.*disabled_integrations=\['botocore'\]"):
        otel_claude.instrument(**cap)

    assert vars(httpx.Client)["send"] is plain
    otel_claude.instrument(**cap, disabled_integrations=["botocore"])
    with pytest.raises(RuntimeError):
        otel_claude.instrument(**cap, integrations=["botocore"])
    assert post(FakeClaude("Hello.")).turns == 1


def test_the_variable_leaves_a_client_out_too(unfit_botocore, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_CLAUDE_DISABLED_INTEGRATIONS", "botocore, httpx")

    otel_claude.instrument(limits=Limits(usd=1))

    assert "cannot be hooked" not in caplog.text
    assert post(FakeClaude("Hello.")).turns == 0


def test_with_no_cap_it_is_logged(unfit_botocore, caplog):
    otel_claude.instrument()

    assert "botocore.endpoint cannot be hooked" in caplog.text


def test_every_patch_can_be_left_out_by_name():
    places = [(threading.Thread, "start"), (ThreadPoolExecutor, "submit"), (asyncio.BaseEventLoop, "create_task")]
    plain = [vars(owner)[name] for owner, name in places]

    def hooked():
        return [vars(owner)[name] is not function for (owner, name), function in zip(places, plain, strict=True)]

    otel_claude.instrument(integrations=["anthropic"])
    assert hooked() == [True, True, True]
    otel_claude.instrument(integrations=["anthropic"], disabled_integrations=["threading"])
    assert hooked() == [False, False, True]


class Sender(httpx.Client):
    def __init__(self, name):  # a real client's locks cannot be copied
        self.name = name


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_what_we_hook_is_copied_as_it_is_without_us(duplicate):
    import uvicorn  # noqa: F401 (for its hook on `raise_signal`)

    def copies():
        sender = Sender("a")
        method = duplicate(sender.send)
        assert duplicate(httpx.Client.send) == httpx.Client.send
        assert duplicate(signal.raise_signal) is signal.raise_signal
        assert type(method) is type(sender.send)
        return method.__name__, method.__self__.name, method.__self__ is sender

    before = copies()
    otel_claude.instrument()

    assert copies() == before
