"""What the engine tells its observer, which makes the spans, metrics, costs, findings, log and record.

A report is a frozen value. It is given on the thread where the thing happened, with none of our locks held. Times are
Unix nanoseconds.

What the observer gathers about a run, a loop, a turn or a tool call has to last as long as that does. So each has an
`Observed` object, which belongs to the observer: the engine keeps it, and hands it back in its reports.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from ..formats.messages import Reply, Request
    from ..formats.prompt import Prompt
    from ..ledger.units import Amounts
    from ..observers.costs import Split
    from ..observers.findings import Finding
    from ..observers.record import Progress
    from ..pricing.cost import Bill
    from ..runs.limits import Limits
    from ..runs.rules import Answer, Streaks
    from ..stop import Stop
    from .inputs import Endpoint

EXACT, INFERRED, SHARED, SERVER = "exact", "inferred", "shared", "server"
OK, FAILED, UNANSWERED = "ok", "error", "unanswered"
RAISE, WARN, WRAP_UP = "raise", "warn", "wrap_up"


class Observer(Protocol):
    """No method raises."""

    def attempt_ended(self, attempt: AttemptReport, /) -> None: ...
    def turn_ended(self, turn: TurnReport, /) -> None: ...
    def tools_ended(self, tools: ToolsReport, /) -> None: ...
    def run_ended(self, run: RunReport, /) -> None: ...
    def stopped(self, stop: StopReport, /) -> None: ...
    def charged(self, charge: ChargeReport, /) -> None: ...


class Tracing(Protocol):
    """Spans cannot wait for a report, since other spans nest in them meanwhile. No method raises."""

    def begin_run(self, run: ObservedRun, outer_span: Span | None, turn: ObservedTurn | None, /) -> None:
        """`outer_span` is that of the block or tool around it. `turn` is given if only its reply showed the tools."""

    def begin_turn(self, turn: ObservedTurn, run: ObservedRun, scope_span: Span | None, in_scope: bool, /) -> None:
        """Before the client can make a span of its own. A scope is the innermost block or tool."""

    def begin_chat(
        self, turn: ObservedTurn, to: Endpoint, request: Request, is_stream: bool, own_span: Span | None, at: int, /
    ) -> None:
        """Once the first request is known. `own_span` is the client's."""

    def show_hold(self, turn: ObservedTurn, waited: float, max_tokens: int, lowered_by: str | None, /) -> None:
        """As an attempt is sent, if it has waited, was lowered or is a repeat."""

    def begin_tool(self, call: Observed, tool: Tool, own_span: Span | None, at: int, /) -> None:
        """For a call that is timed exactly. `own_span` is a client's or a framework's."""

    def trace_id(self, turn: ObservedTurn, /) -> str | None: ...


class Names(Struct, frozen=True):
    agent: str | None = None
    tenant: str | None = None
    session: str | None = None
    labels: Mapping[str, str] = {}


NO_NAMES = Names()


class Observed(Struct, eq=False):
    span: Span | None = None
    is_adopted: bool = False
    """Whether another library made the span, and will end it."""
    parent: Span | None = None
    """For a turn, that of its chat span. For a run, what was current when it began."""


class ObservedRun(Observed, eq=False):
    """The engine fills in the fields up to `earlier_span` as the run starts."""

    names: Names = NO_NAMES
    is_block: bool = False
    started_at: int = 0
    outer: tuple[ObservedRun, ...] = ()
    """The runs around it, from the inside out."""
    earlier_span: Span | None = None
    """That of the run which it goes on from."""
    attributes: Mapping[str, str] | None = None
    """Its names, as every span of it has them."""
    turns: int = 0
    costs: dict[str, float] = {}
    """Nano-dollars by source. Like `turns`, they include those of the runs inside it."""
    findings: dict[Hashable, Finding] = {}
    all_findings: dict[Hashable, Finding] = {}
    """For a block: with those of the runs inside it."""
    progress: Progress | None = None


class ObservedTurn(Observed, eq=False):
    around_turn: Span | None = None
    """What a client must make current for its whole call, so that a chat span of its own gets the right parent."""
    around_attempt: Span | None = None
    """What it must make current for each request, so that HTTP spans nest."""
    shared_bills: list[Bill] | None = None
    """Under a framework's chat span, the bills of all the turns there. The client should then make no span."""
    repeats: int = 0
    repeated_nano: int = 0
    splits: tuple[Split, ...] = ()


class ObservedLoop(Struct, eq=False, gc=False):
    recent: tuple[int, ...] = ()
    """Digests of the results of its last rounds."""
    same_results: int = 0
    failures: dict[Hashable, list[tuple[int, int]]] = {}
    """By tool and by call, since it last succeeded: each result, and the loop's successes until then."""
    successes: int = 0


class Streaking(Struct, frozen=True):
    """How near a loop is to being stopped."""

    streaks: Streaks
    limits: Limits


class AttemptReport(Struct, frozen=True):
    """A request was sent, and has been charged or has cost nothing."""

    run: ObservedRun
    turn: ObservedTurn
    caller: Hashable
    endpoint: Endpoint
    request: Request
    """The turn's first, like `prompt`: a resume or a fallback has changed its own."""
    prompt: Prompt
    model: str
    sent_at: int
    is_first: bool
    lowered_by: str | None
    """Why its `max_tokens` was lowered: `share`, `cap` or `reply_tokens`."""
    error: str | None
    reply: Reply | None = None
    """`None` if the request never left, or the API rejected it."""
    bills: Sequence[Bill] = ()
    """The turn's so far. With a reply, the last is this attempt's."""
    is_dropped: bool = False
    """The reply reached its share, and is asked for again."""
    is_refused: bool = False
    """The caller gets `LimitExceeded` in place of the reply."""
    is_wrap_up: bool = False
    nudged: Streaking | None = None
    """Where the request is a follow-up to a final reply."""


class Standing(Struct, frozen=True):
    """What the guard saw before a turn was sent."""

    loop: int
    turns: int
    streaks: Streaks
    depth: int
    forces: bool
    context: int
    tool_calls: int
    used: Amounts
    least: Amounts
    """What a cap must have unspent to admit the turn."""


class TurnReport(Struct, frozen=True):
    run: ObservedRun
    turn: ObservedTurn
    provider: str
    model: str | None
    """`None` if nothing was sent."""
    reply: Reply | None
    bills: Sequence[Bill]
    error: str | None
    started_at: int
    ended_at: int
    first_content_at: int | None
    waited: float
    """Seconds spent waiting for other calls' holds, which are no part of the model's time."""
    standing: Standing | None = None
    """Only if a record is kept, like the next two."""
    totals: RunReport | None = None
    ends_its_run: bool = False


class Tool(Struct, frozen=True):
    """A tool call, as the model asked for it."""

    run: ObservedRun
    id: str
    name: str
    input: Any
    is_declared: bool
    on_server: bool
    content_limit: int
    asked_under: Span | None
    """The parent of the chat span of the turn that asked."""


class ToolReport(Struct, frozen=True):
    """Once for each call."""

    tool: Tool
    call: Observed
    outcome: str
    error: str | None
    timing: str | None
    """`None` for a call that we did not see asked for, which has no span and no time."""
    start: int
    end: int
    content: object = None
    shown_by: ObservedTurn | None = None
    """The turn that showed the result."""


class RoundReport(Struct, frozen=True):
    """What a request showed of the round before it."""

    run: ObservedRun
    missing: Sequence[str] = ()
    """The names of the calls that got no result."""
    has_unknown_result: bool = False
    forced_again: str | None = None
    """The tool that this request forces, as the last one did."""
    answers: Sequence[Answer] = ()
    loop: ObservedLoop | None = None
    """Given with `answers`, like `streaking`."""
    streaking: Streaking | None = None


class ToolsReport(Struct, frozen=True):
    """Calls that were timed exactly end one by one. The others end together, when a request brings their results."""

    ended: Sequence[ToolReport]
    round: RoundReport | None = None


class RunReport(Struct, frozen=True):
    """A run's totals, with its children's. A late call opens a run again, so it can end more than once."""

    run: ObservedRun
    turns: int
    tool_calls: int
    spent: Amounts
    stopped_by: str | None
    error: str | None
    active_at: int
    endings: int
    has_tools: bool
    id: str
    parent: RunReport | None
    """These two are given only if a record is kept."""


class StopReport(Struct, frozen=True):
    run: ObservedRun
    turn: ObservedTurn
    stop: Stop
    action: str
    owner: Names
    """Of the run whose limit it is. For a `WARN`, that may be one around `run`."""
    is_first: bool
    """In that run, for this reason and action. A `WARN` is reported only then."""
    was_sent: bool
    waited: float


class ChargeReport(Struct, frozen=True):
    """`charge()` has added a cost to a run and those around it, or to none."""

    totals: RunReport | None
    what: str
    nano: int
    at: int
