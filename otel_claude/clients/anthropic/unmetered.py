"""Warns of the requests that start spending on the server, out of a client's sight."""

from __future__ import annotations

import logging
import re
from typing import Any

from ...context import origin
from ...engine.setup import installed
from ...faults import contained, log_once
from ..unseen import SPENDS_ON_SERVER

_BATCHES = "messages/batches"


@contained
def warn_of_server_spending(options: Any) -> None:
    match = SPENDS_ON_SERVER.search(str(options.url)) if options.method.lower() == "post" else None
    if match is None or (setup := installed.active) is None:
        return
    endpoint, run = re.sub("/.+/", "/{id}/", match[1]), origin().run
    has_cap = run.has_cap(setup.limits) if run else setup.limits.has_cap
    if endpoint == _BATCHES and has_cap:
        message = "/v1/%s spends on the server after the run: it counts against budgets, and not against a run's cap."
    elif endpoint != _BATCHES and (has_cap or setup.has_budgets):
        message = "/v1/%s spends on the server, where no cap or budget can see it: it is not counted."
    else:
        return
    log_once(("server", endpoint), logging.WARNING, message, endpoint)
