import re

import pytest

from otel_claude.testing import FakeClaude
from tests.servers import otlp_http
from tests.support import free_port


@pytest.fixture
def localised(monkeypatch):
    """Points the addresses in the manual at servers of our own."""
    with FakeClaude().serve() as api, otlp_http() as (collector, _):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", api)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "fake")
        monkeypatch.setenv("ANTHROPIC_ADMIN_KEY", "fake-admin")

        def localise(code):
            code = code.replace("http://localhost:4318", collector).replace("9464", str(free_port()))
            assert not re.search(r"(?<!sqlite)://(?!127\.0\.0\.1)\w", code), "this would reach an outside server"
            return re.sub(r"--duration \d+", "--duration 1", code)

        yield localise
