from contextlib import closing

import pytest

import otel_claude
from otel_claude import live
from otel_claude.testing import FakeClaude

from .support import REPLY, Relay


@pytest.fixture
def fake():
    return FakeClaude([REPLY])


@pytest.fixture
def relay(redis_server, monkeypatch):
    monkeypatch.setattr(live, "EVERY_SECONDS", float("inf"))  # tests count the round trips of calls
    with closing(Relay(redis_server.port)) as relay:
        yield relay
        otel_claude.uninstrument()


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.slow)])
def shared_store(request, tmp_path):
    """The URL of each kind of store that processes can share."""
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return f"sqlite://{tmp_path}/ledger.db"
