"""Traces, tool metrics, true cost and spending caps for Claude tool-use agents. Start with `instrument()`."""

from .context.block import Run, run
from .instrumentor import flush, instrument, uninstrument
from .ledger.budgets import Balance, Budget, Notice
from .ledger.stores.base import StoreError
from .observers.findings import Finding
from .operations import balance, charge, pause, resume, set_limit, spend
from .pricing.rates import Price
from .runs.limits import Limits
from .stop import LimitExceeded
from .tools.dispatch import arun_tools, run_tools
from .tools.timing import tool, tool_call

__all__ = [
    "Balance",
    "Budget",
    "Finding",
    "LimitExceeded",
    "Limits",
    "Notice",
    "Price",
    "Run",
    "StoreError",
    "arun_tools",
    "balance",
    "charge",
    "flush",
    "instrument",
    "pause",
    "resume",
    "run",
    "run_tools",
    "set_limit",
    "spend",
    "tool",
    "tool_call",
    "uninstrument",
]
