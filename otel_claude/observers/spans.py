"""The spans of runs, turns and tool calls. One that a client or framework has made is adopted.

No attribute holds content unless the user has turned on the SDK's content mode. The functions after the class are for
clients, frameworks and the context too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.trace import NonRecordingSpan, Span, SpanKind, Status, StatusCode, Tracer

from ..engine.reports import (
    EXACT,
    NO_NAMES,
    UNANSWERED,
    AttemptReport,
    Observed,
    ObservedRun,
    ObservedTurn,
    RunReport,
    StopReport,
    Tool,
    ToolReport,
    ToolsReport,
    TurnReport,
)
from ..faults import contained
from ..formats.encoding import encode
from ..integrations import is_on
from ..ledger.units import TOKENS, USD
from ..pricing import NANO
from ..pricing.cost import Bill, total
from ..telemetry.meter import label_text
from ..telemetry.table import AGENT, ERROR, OPERATION, PROVIDER, REQUEST_MODEL, RESPONSE_MODEL, TIMING, TOOL, TOOL_TYPE
from .costs import costs_of

if TYPE_CHECKING:
    from ..engine.inputs import Endpoint
    from ..formats.messages import Reply, Request

Attributes = dict[str, Any]

_ERROR_STATUS = Status(StatusCode.ERROR)
_MOST_SOURCES = 30  # a span keeps only 128 attributes
_WAIT = "otel_claude.hold.wait"

_chat_makers: dict[str, str] = {}
"""The integrations whose frameworks make chat spans, by the name of their tracer."""
_shared_bills: WeakKeyDictionary[Span, list[Bill]] = WeakKeyDictionary()


class Spans:
    def __init__(self, tracer: Tracer, tool_spans: bool) -> None:
        self._tracer, self._tool_spans = tracer, tool_spans

    def begin_run(self, run: ObservedRun, outer_span: Span | None, turn: ObservedTurn | None) -> None:
        if run.is_adopted:
            annotate(run.span, _of_names(run))
            return
        ambient = (turn.parent if turn else None) or trace.get_current_span()
        name = "invoke_agent" if run.names.agent is None else f"invoke_agent {label_text(run.names.agent)}"
        attributes = {OPERATION: "invoke_agent", **_of_names(run)}
        run.span = self._start(name, ambient if span_id(ambient) else outer_span, attributes, run.started_at)
        run.parent = _remains(ambient)

    def run_ended(self, totals: RunReport) -> None:
        run, span = totals.run, totals.run.span
        if totals.endings > 1 or span is None:
            return
        if run.earlier_span is not None and span.is_recording():
            span.add_link(run.earlier_span.get_span_context())
        show_totals(totals)
        run.span, run.earlier_span = _remains(span), None
        if not run.is_adopted:
            _end(span, totals.error, totals.active_at)

    def begin_turn(self, turn: ObservedTurn, run: ObservedRun, scope_span: Span | None, in_scope: bool) -> None:
        turn.parent = ambient = trace.get_current_span()
        home = run.span
        if in_scope and (run.is_block or home is None):
            home = scope_span
        if _chat_makers and _is_frameworks_chat(ambient):
            turn.span, turn.is_adopted, turn.parent = ambient, True, home or ambient
            turn.shared_bills = _shared_bills.setdefault(ambient, [])
        elif home is not None and home is not ambient and not _is_users(ambient, run):
            turn.parent = turn.around_turn = home

    def begin_chat(
        self, turn: ObservedTurn, to: Endpoint, request: Request, is_stream: bool, own_span: Span | None, at: int
    ) -> None:
        if turn.shared_bills is not None:
            return
        if is_decided(own_span, turn.parent):
            turn.span, turn.is_adopted = own_span, True
            return
        model, (host, port) = label_text(request.model), to.server()
        attributes: Attributes = {OPERATION: "chat", PROVIDER: to.provider, REQUEST_MODEL: model}
        if request.max_tokens:
            attributes["gen_ai.request.max_tokens"] = request.max_tokens
        if host:
            attributes.update({"server.address": host, "server.port": port})
        if is_stream:
            attributes["gen_ai.request.stream"] = True
        turn.span = self._start(f"chat {model}", turn.parent, attributes, at, SpanKind.CLIENT)
        if span_id(turn.span):
            turn.around_attempt = turn.span

    def show_hold(self, turn: ObservedTurn, waited: float, max_tokens: int, lowered_by: str | None) -> None:
        if waited:
            annotate(turn.span, {_WAIT: waited})
        if lowered_by is not None or turn.repeats:
            sent = {"otel_claude.hold.max_tokens": max_tokens, "otel_claude.hold.lowered_by": lowered_by or "none"}
            annotate(turn.span, sent)

    def attempt_ended(self, attempt: AttemptReport) -> None:
        turn = attempt.turn
        if attempt.reply is None:
            return
        if turn.shared_bills is not None:
            turn.shared_bills.append(attempt.bills[-1])
        show_cost(turn, attempt.run, turn.shared_bills or attempt.bills)
        if attempt.is_dropped:
            turn.repeats, turn.repeated_nano = turn.repeats + 1, turn.repeated_nano + attempt.bills[-1].nano
            usd = turn.repeated_nano / NANO
            annotate(turn.span, {"otel_claude.hold.repeats": turn.repeats, "otel_claude.hold.repeat.cost.usd": usd})
        if attempt.is_refused:  # the client will not see this reply, so its span would lack the usage
            annotate(turn.span, _of_reply(attempt.reply, attempt.bills))

    def stopped(self, report: StopReport) -> None:
        stop, span = report.stop, report.turn.span
        if report.waited:
            annotate(span, {_WAIT: report.waited})
        facts = {name: getattr(stop, name) for name in ("reason", "limit", "used", "budget")}
        facts["action"] = report.action
        named = {f"otel_claude.stop.{name}": value for name, value in facts.items() if value is not None}
        _add_event(report.run.span or span, "otel_claude.stop", named)

    def turn_ended(self, report: TurnReport) -> None:
        span = report.turn.span
        if span is None or report.turn.is_adopted or not span.is_recording():
            return
        if report.first_content_at is not None:
            seconds = max(0, (report.first_content_at - report.started_at) / 1e9 - report.waited)
            span.set_attribute("gen_ai.response.time_to_first_chunk", seconds)
        if report.reply is not None:
            span.set_attributes(_of_reply(report.reply, report.bills))
        _end(span, report.error, report.ended_at)

    def trace_id(self, turn: ObservedTurn) -> str | None:
        return trace_id(turn.span) or trace_id(turn.parent)

    def begin_tool(self, call: Observed, tool: Tool, own_span: Span | None, at: int) -> None:
        if own_span is not None:
            call.span, call.is_adopted = own_span, True
            annotate(own_span, {TIMING: EXACT, **_of_names(tool.run)})
        elif self._tool_spans:
            call.span, call.is_adopted = self._start_tool(tool, EXACT, parent_for_tool(tool), at), False

    def tools_ended(self, tools: ToolsReport) -> None:
        for ended in tools.ended:
            call, tool = ended.call, ended.tool
            if ended.timing is not None and ended.timing != EXACT and self._tool_spans and not call.is_adopted:
                call.span = self._start_tool(tool, ended.timing, _parent_from_traffic(ended), ended.start)
            if call.span is None:
                continue
            if ended.outcome == UNANSWERED:
                annotate(call.span, {"otel_claude.tool.outcome": UNANSWERED})
            if tool.content_limit and ended.content is not None:
                annotate(call.span, {"gen_ai.tool.call.result": _content(ended.content, tool.content_limit)})
            if not call.is_adopted:
                _end(call.span, ended.error, ended.end)

    def _start_tool(self, tool: Tool, timing: str, parent: Span | None, at: int) -> Span:
        name = label_text(tool.name)
        attributes = {
            OPERATION: "execute_tool",
            TOOL: name,
            "gen_ai.tool.call.id": label_text(tool.id),
            TOOL_TYPE: "extension" if tool.on_server else "function",
            TIMING: timing,
            **_of_names(tool.run),
        }
        if tool.content_limit:
            attributes["gen_ai.tool.call.arguments"] = _content(tool.input, tool.content_limit)
        return self._start(f"execute_tool {name}", parent, attributes, at)

    def _start(
        self, name: str, parent: Span | None, attributes: Attributes, at: int, kind: SpanKind = SpanKind.INTERNAL
    ) -> Span:
        under = trace.set_span_in_context(parent or trace.INVALID_SPAN)  # keeps the baggage
        return self._tracer.start_span(name, under, kind, attributes, None, at)


# Which span is whose


def span_id(span: Span | None) -> int:
    return 0 if span is None else span.get_span_context().span_id


@contained
def trace_id(span: Span | None) -> str | None:
    if span is None or not span_id(span):
        return None
    return f"{span.get_span_context().trace_id:032x}"


def is_decided(span: Span | None, parent: Span | None) -> bool:
    """Whether another library made a span of its own, even if its sampler then dropped it."""
    return span is not None and (span.is_recording() or span_id(span) not in (0, span_id(parent)))


def made_since(before: Span) -> Span | None:
    """The current span, if another library has made it since that one was current."""
    span = trace.get_current_span()
    return span if span is not before and is_decided(span, before) else None


def adopt(observed: Observed, span: Span | None) -> None:
    """For a run before it begins, which needs `show_totals` before the span ends; or for a call that is to get none."""
    if observed.span is None:
        observed.span, observed.is_adopted = span, True


def adopt_chats(tracer: str, integration: str) -> None:
    """A turn that is made under a chat span of this tracer's gets no other."""
    _chat_makers[tracer] = integration


def parent_for_tool(tool: Tool) -> Span:
    ambient = trace.get_current_span()
    if _is_users(ambient, tool.run):
        return ambient
    return tool.run.span or tool.asked_under or ambient


def _is_users(ambient: Span, run: ObservedRun) -> bool:
    """A span that the user has made current since the run began stays the parent of what is done in it."""
    return ambient is not trace.INVALID_SPAN and span_id(ambient) not in (0, span_id(run.parent))


def _is_frameworks_chat(span: Any) -> bool:
    integration = _chat_makers.get(getattr(getattr(span, "instrumentation_scope", None), "name", ""))
    return bool(integration and is_on(integration) and span.is_recording() and span.attributes.get(OPERATION) == "chat")


def _parent_from_traffic(ended: ToolReport) -> Span | None:
    """A span of the user's is the tool's parent only if it was around both the question and the answer."""
    asked, of_run = ended.tool.asked_under, ended.tool.run.span
    if ended.shown_by is None:
        return of_run or asked
    answered = ended.shown_by.parent
    if asked is answered or span_id(asked) == span_id(answered):
        return answered
    return of_run or answered


def _remains(span: Span) -> Span:
    """All that is needed of a span to parent another."""
    return NonRecordingSpan(span.get_span_context())


# What a span says


def annotate(span: Span | None, added: Mapping[str, Any]) -> None:
    if span is not None and span.is_recording():
        for name, value in added.items():  # quicker than set_attributes, for a few
            span.set_attribute(name, value)


def _add_event(span: Span | None, name: str, facts: Attributes) -> None:
    if span is not None and span.is_recording():
        span.add_event(name, facts)


def show_cost(turn: ObservedTurn, run: ObservedRun, bills: Sequence[Bill]) -> None:
    nano, basis = (bills[0].nano, bills[0].basis) if len(bills) == 1 else total(bills)
    annotate(turn.span, {"otel_claude.cost.usd": nano / NANO, "otel_claude.cost.basis": basis, **_of_names(run)})


@contained
def show_totals(totals: RunReport) -> None:
    run = totals.run
    if run.span is None or not run.span.is_recording():
        return
    attributes: Attributes = {
        "otel_claude.run.cost.usd": totals.spent[USD] / NANO,
        "otel_claude.run.tokens": totals.spent[TOKENS],
        "otel_claude.run.turns": totals.turns,
        "otel_claude.run.tool_calls": totals.tool_calls,
    }
    for source, usd in costs_of(run, totals.spent[USD], _MOST_SOURCES).items():
        attributes[f"otel_claude.run.cost.by_source.{source}"] = usd
    findings = list((run.all_findings if run.is_block else run.findings).values())
    if lost := sum(finding.usd for finding in findings if finding.code == "cache_miss"):
        attributes["otel_claude.run.cost.cache_miss.usd"] = lost
    if totals.stopped_by is not None:
        attributes["otel_claude.run.stopped_by"] = totals.stopped_by
    run.span.set_attributes(attributes)


@contained
def add_retry(span: Span | None, failed_attempts: int, error: str, pause: float) -> None:
    annotate(span, {"otel_claude.tool.retries": failed_attempts})
    _add_event(span, "otel_claude.tool.retry", {ERROR: error, "otel_claude.tool.retry.delay": pause})


def pause_tool(call: Observed, name: str, at: int | None) -> None:
    """The call will be run again, and have its `execute_tool` span then. This one stays for what is nested in it."""
    if call.span is not None and not call.is_adopted:
        call.span.update_name(f"pause {label_text(name)}")
        annotate(call.span, {OPERATION: "pause"})
        call.span.end(at)
    call.span, call.is_adopted = None, False


def _of_names(run: ObservedRun) -> Mapping[str, str]:
    if run.attributes is None and run.names is not NO_NAMES:
        names = run.names
        named = {AGENT: names.agent, "gen_ai.conversation.id": names.session, "otel_claude.tenant": names.tenant}
        named |= {f"otel_claude.label.{name}": value for name, value in names.labels.items()}
        run.attributes = {name: label_text(value) for name, value in named.items() if value is not None}
    return run.attributes or {}


def _of_reply(reply: Reply, bills: Sequence[Bill]) -> Attributes:
    """What the SDK writes on a chat span of its own."""
    prompt = output = cache_read = cache_write = 0
    for bill in bills:
        for line in bill.lines:
            prompt += line.usage.prompt
            output += line.usage.output
            cache_read += line.usage.cache_read
            cache_write += line.usage.cache_write
    attributes: Attributes = {
        "gen_ai.response.id": label_text(reply.id),
        RESPONSE_MODEL: label_text(reply.model),
        "gen_ai.response.finish_reasons": reply.stop_reason and [label_text(reply.stop_reason)],
        "gen_ai.usage.input_tokens": prompt,
        "gen_ai.usage.output_tokens": output,
        "gen_ai.usage.cache_read.input_tokens": cache_read,
        "gen_ai.usage.cache_write.input_tokens": cache_write,
        "gen_ai.usage.reasoning.output_tokens": reply.reasoning,
    }
    return {name: value for name, value in attributes.items() if value}


def _content(value: object, limit: int) -> str:
    return encode(value)[:limit].decode(errors="ignore")


def _end(span: Span, error: str | None, at: int) -> None:
    if error is not None and span.is_recording():
        span.set_attribute(ERROR, error)
        span.set_status(_ERROR_STATUS)
    span.end(at)
