"""`claude-agent-sdk`, whose requests leave from a subprocess: the Claude Code CLI.

Each CLI gets a gateway, so its requests are metered as any others are. The hooks here add what requests do not show:
which query they belong to, how long each tool ran, and the place at which to raise `LimitExceeded`.
"""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import anyio
import wrapt
from msgspec.structs import replace

from .. import hooks
from ..call import Attempt, Sender, Turn, must_refuse
from ..context import origin
from ..context.block import Run
from ..context.scope import attach_span, current_span
from ..engine import conversations, tools
from ..engine.inputs import ANTHROPIC, BEDROCK, Endpoint
from ..engine.rounds import TOOL_ERROR
from ..engine.setup import installed
from ..faults import contained
from ..formats.encoding import Json, as_count, as_dict, as_text
from ..formats.messages import read_reply
from ..hooks import Args, Function, Hook, Kwargs, Unfit
from ..observers import spans
from ..offload import finished, in_background
from ..runs.state import RunState, ToolCall
from ..stop import FAULT, LimitExceeded
from .gateway import Gateway, claude_code, is_capped, seconds_to_retry
from .gateway.upstreams import Unroutable

_QUERY, _TRANSPORT = "claude_agent_sdk._internal.query", "claude_agent_sdk._internal.transport.subprocess_cli"
_OURS = "_otel_claude"
_SECONDS_TO_CHARGE = 5
_STOPPED = "otel-claude has stopped this query."
"""The CLI keeps it in its transcript, so it has no amounts."""
_COUNTS = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "cacheReadInputTokens": "cache_read_input_tokens",
    "cacheCreationInputTokens": "cache_creation_input_tokens",
    "cacheCreationEphemeral1hInputTokens": "ephemeral_1h_input_tokens",
    "webSearchRequests": "web_search_requests",
}

_query: ContextVar[Query] = ContextVar("otel_claude.query")
_served_span: ContextVar[Any] = ContextVar("otel_claude.served", default=None)
"""That of the call which one of the program's own MCP servers is about to serve."""


def attach() -> None:
    hooks.apply(
        [
            Hook(_TRANSPORT, "SubprocessCLITransport._build_command", _build_command),
            Hook(_QUERY, "Query.__init__", _connected, ("transport",), ("hooks",)),
            Hook(_QUERY, "Query.initialize", _initialize),
            Hook(_QUERY, "Query.receive_frame", _receive_frame),
            Hook(_QUERY, "Query._handle_sdk_mcp_request", _mcp_request, ("server_name", "message")),
            Hook(_QUERY, "Query.close", _close),
            Hook("claude_agent_sdk.client", "ClaudeSDKClient.query", _client_query),
        ]
    )
    with suppress(Unfit):  # before 2.0, `mcp` makes no spans
        hooks.apply([Hook("mcp.server._otel", "OpenTelemetryMiddleware.__call__", _mcp_span, ("ctx", "call_next"))])


class Query:
    """All that one prompt sets going, sub-agents in the background too. Outside a block, it is a run of its own."""

    def __init__(self, site: Context, earlier: Query | None) -> None:
        """`site` is where the program made it."""
        self.site, self._inside = site, site.copy()
        self.stop: LimitExceeded | None = None
        self.delay: LimitExceeded | None = None
        """A refusal that the CLI has been told to wait out."""
        self.has_raised = False
        self._block: Run | None = None
        self._own_run: RunState | None = None
        self._inside.run(self._begin, earlier)
        self.context = self._inside.copy()

    def _begin(self, earlier: Query | None) -> None:
        _query.set(self)
        if (outer := origin().run) is None or not outer.is_block:
            self._block = Run({}, None).__enter__()
            self._own_run = origin().run
            if earlier is not None and earlier._own_run is not None and self._own_run is not None:
                conversations.continue_in(self._own_run, earlier._own_run)

    def end(self) -> None:
        if (block := self._block) is not None:
            self._block = None
            self._inside.run(block.__exit__, None if self.stop is None else LimitExceeded)


class Session(Gateway):
    """One CLI process. The gateway's thread and the SDK's tasks both come here."""

    def __init__(self) -> None:
        super().__init__()
        self.obstacle: str | None = "it has a transport of its own"
        """Why its requests do not come through the gateway."""
        self._lock = threading.RLock()
        self._site = _here()
        self._query: Query | None = None
        self._recent: deque[Query] = deque(maxlen=8)
        """An earlier query may still have work in the background."""
        self._sub_agents = claude_code.SubAgents()
        self._tasks: set[str] = set()
        self._stops: list[tuple[Json, LimitExceeded]] = []
        """Each with the frame that it is to take the place of."""
        self._charged: dict[str, Counter[str]] = defaultdict(Counter)
        self.is_working = False

    def route(self, command: list[str], transport: Any) -> list[str]:
        options = transport._options
        try:
            launch = claude_code.route_claude_code(self, command, os.environ | options.env, Path(options.cwd or "."))
        except Unroutable as error:
            self.obstacle = str(error)
            self.close()
            return command
        self.obstacle = None
        transport._options = dataclasses.replace(options, env=options.env | launch.variables)
        transport._max_buffer_size *= 2  # a hook's frame has a tool's input as well as its result
        return launch.command

    def refuse_if_capped(self) -> None:
        """A CLI that has no gateway would spend freely."""
        if self.obstacle is not None and is_capped():
            raise LimitExceeded(f"Stopped: this query cannot be capped, as {self.obstacle}.", reason="unmetered")

    def expect_prompt(self) -> None:
        """Called where the program makes it."""
        with self._lock:
            if not self.is_working:
                self._end_query()
            self._site, self.is_working = _here(), True

    def _current(self) -> Query:
        with self._lock:
            if self._query is None:
                self._query = Query(self._site, self._recent[-1] if self._recent else None)
                self._recent.append(self._query)
            return self._query

    def _end_query(self) -> None:
        with self._lock:
            if self._query is not None:
                self._query.end()
            self._query = None

    def context_for(self, headers: Mapping[str, str], body: bytes) -> Context:
        with self._lock:
            main = self._current().context
            return self._sub_agents.context_for(main, headers, body) or main

    def check(self, headers: Mapping[str, str]) -> None:
        """A stop ends the whole query, where the main agent would go on after a sub-agent's."""
        query = _query.get()
        query.delay = None
        if query.stop is not None:
            raise LimitExceeded(_STOPPED)

    def refused(self, stop: LimitExceeded) -> str:
        query = _query.get()
        if seconds_to_retry(stop) is None:
            query.stop = query.stop or stop
        else:
            query.delay = stop
        return _STOPPED

    async def before_prompt(self, told: Json, *_: object) -> Json:
        """A stopped query lasts until the program's next prompt, which may come in a stream of them."""
        query = self._query
        if query is not None and query.has_raised and not as_text(told.get("prompt")).startswith("<task-notification>"):
            self._end_query()
        self.is_working = True
        return {}

    async def after_tool(self, told: Json, *_: object) -> Json:
        contained(self._time_tool)(told)
        return {}

    def _time_tool(self, told: Json) -> None:
        """The CLI tells how long it ran, which leaves out any wait for permission."""
        if (found := self._find_call(told.get("tool_use_id"))) is None:
            return
        (call, context), now, error = found, time.time_ns(), None
        if call.started_at is None:
            context.run(tools.begin, call, None, now - as_count(told.get("duration_ms")) * 1_000_000)
        if told.get("hook_event_name") == "PostToolUseFailure":
            error = claude_code.INTERRUPTED if told.get("is_interrupt") else TOOL_ERROR
        tools.finish(call, now, error)

    @contextmanager
    def serving(self, message: object) -> Iterator[None]:
        """Around a message to one of the program's own MCP servers. A tool's own calls to Claude join the run."""
        call_id = as_dict(as_dict(as_dict(message).get("params")).get("_meta")).get("claudecode/toolUseId")
        if (found := contained(self._find_call)(call_id)) is None:
            yield
            return
        call, context = found
        attach_span(context.run(current_span))  # this task has the span from when the CLI was started
        scope = claude_code.enter_call(call, time.time_ns())
        _served_span.set(call.observed.span)
        try:
            yield
        finally:
            tools.finish(call, time.time_ns(), None)
            scope.leave()

    def _find_call(self, call_id: object) -> tuple[ToolCall, Context] | None:
        with self._lock:
            for query in reversed(self._recent):
                for call in query.context.copy().run(claude_code.open_calls):
                    if call.id == call_id:
                        return call, self._sub_agents.around(call, query.context)
        return None

    @contained
    def read(self, frame: Json) -> None:
        kind, query = frame.get("subtype"), self._query
        if frame.get("type") == "result":
            self.is_working = False
            if query is not None:
                self._read_result(frame, query)
        elif kind == "task_started" and frame.get("task_type") == "local_agent":
            self._tasks.add(as_text(frame.get("task_id")))
        elif kind == "task_notification":
            self._tasks.discard(as_text(frame.get("task_id")))
        elif kind == "session_state_changed" and query is not None:
            is_over = frame.get("state") == "idle" and not (self._tasks or self.is_working)
            if is_over and query.stop is None:
                self._end_query()

    def _read_result(self, frame: Json, query: Query) -> None:
        if frame.get("is_error"):
            query.stop = query.stop or query.delay
        if query.stop is not None and not query.has_raised:
            query.has_raised, query.stop.reply = True, _as_message(frame)
            self._stops.append((frame, query.stop))
            query.end()
        if query.site is not self._site:  # the next prompt has been waiting
            self._end_query()

    def hides(self, frame: Json) -> bool:
        """The CLI reports a refusal as a message of the model's, and then as a result, for which we have raised."""
        if (query := self._query) is None or query.stop is None:
            return False
        is_error = frame.get("type") == "assistant" and "error" in frame
        return is_error or (frame.get("type") == "result" and query.has_raised)

    def take_stop(self, frame: Json | None) -> LimitExceeded | None:
        """The one to raise in place of this frame. `None` is the end of the stream."""
        if self._stops and (frame is None or frame is self._stops[0][0]):
            return self._stops.pop(0)[1]
        if frame is None and self._recent and not (query := self._recent[-1]).has_raised:
            query.has_raised = True
            return query.stop
        return None

    @contained
    def charge_totals(self, result: Json) -> None:
        """For a CLI whose requests have not come. It may block on the store."""
        latest = result.get("model_usage_since_last_result")  # the totals also have a resumed session's earlier days
        for model, entry in as_dict(result.get("modelUsage") if latest is None else latest).items():
            counts = Counter({ours: as_count(as_dict(entry).get(theirs)) for theirs, ours in _COUNTS.items()})
            if latest is None:
                counts, self._charged[model] = counts - self._charged[model], counts
            if counts.total():
                self.obstacle = self.obstacle or "something has given the CLI another address"
                query = self._current()
                query.context.copy().run(_charge, model, counts)
                try:
                    query.context.copy().run(self.refuse_if_capped)
                except LimitExceeded as stop:
                    query.stop = stop

    @contained
    def end(self) -> Future[None]:
        """The CLI may spend no more. The future completes once all that it has spent is charged."""
        charged = self.close()
        charged.add_done_callback(self._end_runs)
        return charged

    @contained
    def _end_runs(self, _: object) -> None:
        with self._lock:
            self._sub_agents.interrupt()
            self._end_query()


class _WatchedTransport(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The SDK reads it in a task of its own, ahead of the caller."""

    def __init__(self, transport: Any, session: Session) -> None:
        super().__init__(transport)
        self._self_session = session

    async def read_messages(self) -> AsyncIterator[Json]:
        session = self._self_session
        try:
            async for frame in self.__wrapped__.read_messages():
                if frame.get("type") == "result" and not session.calls:
                    await finished(in_background(partial(session.charge_totals, frame)))
                is_hidden = session.hides(frame)
                session.read(frame)
                if not is_hidden:
                    yield frame
        finally:
            if session.is_working:  # otherwise its last hooks may yet call Claude
                session.end()


class _Totals(Sender):
    def receive(self, attempt: Attempt, response: Json) -> None:
        attempt.settle(replace(read_reply(response), measured=True, context=None), None)


def _charge(model: str, counts: Counter[str]) -> None:
    usage: Json = dict(counts)
    short = max(0, counts["cache_creation_input_tokens"] - counts["ephemeral_1h_input_tokens"])
    usage |= {"cache_creation": {**counts, "ephemeral_5m_input_tokens": short}, "server_tool_use": dict(counts)}
    body, provider = {"model": model, "max_tokens": 0, "messages": []}, BEDROCK if "anthropic." in model else ANTHROPIC
    if (turn := Turn.begin(partial(Endpoint, provider), body)) is not None:
        with turn:
            _Totals(turn=turn, body=body, can_change=False).charge_late({"model": model, "content": [], "usage": usage})


def _here() -> Context:
    origin()  # which puts the context right, for a block in a generator
    return copy_context()


@contained
def _as_message(frame: Json) -> Any:
    return import_module("claude_agent_sdk._internal.message_parser").parse_message(frame)


@contextmanager
def _failing_closed() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if must_refuse("Hooking the Agent SDK", error, installed.latest, origin()):
            raise LimitExceeded(FAULT.text, reason=FAULT.reason) from None


def _build_command(original: Function, transport: Any, args: Args, kwargs: Kwargs) -> Any:
    command = original(*args, **kwargs)
    with _failing_closed():
        setattr(transport, _OURS, session := Session())
        command = session.route(command, transport)
    if (routed := getattr(transport, _OURS, None)) is not None:
        routed.refuse_if_capped()  # before it starts, since on Bedrock it tries its models at once
    return command


def _connected(original: Function, query: Any, args: Args, kwargs: Kwargs) -> None:
    original(*args, **kwargs)
    with _failing_closed():
        session = getattr(query.transport, _OURS, None) or Session()
        if session.is_open:
            ours = {"UserPromptSubmit": session.before_prompt}
            ours |= dict.fromkeys(("PostToolUse", "PostToolUseFailure"), session.after_tool)
            query.hooks = query.hooks | {
                event: [*query.hooks.get(event, ()), {"hooks": [ours[event]]}] for event in ours
            }
        query.transport = _WatchedTransport(query.transport, session)
        setattr(query, _OURS, session)


async def _initialize(original: Function, query: Any, args: Args, kwargs: Kwargs) -> Any:
    """No prompt has been sent yet, and the SDK closes its transport if this raises."""
    if (session := getattr(query, _OURS, None)) is not None:
        session.refuse_if_capped()
    return await original(*args, **kwargs)


async def _receive_frame(original: Function, query: Any, args: Args, kwargs: Kwargs) -> Any:
    """A stop takes the place of the query's result, or else of whatever ends the stream."""
    if (session := getattr(query, _OURS, None)) is None:
        return await original(*args, **kwargs)
    try:
        frame = await original(*args, **kwargs)
    except Exception:
        if (stop := session.take_stop(None)) is None:
            raise
    else:
        if frame is None and (args or kwargs):  # only a deadline has passed
            return None
        if (stop := session.take_stop(frame)) is None:
            return frame
    raise stop.with_traceback(None)


async def _mcp_request(original: Function, query: Any, args: Args, kwargs: Kwargs) -> Any:
    session, message = getattr(query, _OURS, None), args[1] if len(args) > 1 else kwargs.get("message")
    with session.serving(message) if session else nullcontext():
        return await original(*args, **kwargs)


def _mcp_span(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """As MCP's conventions ask, a call that has a tool span already gets no second one."""
    if (span := _served_span.get()) is None or len(args) != 2:
        return original(*args, **kwargs)
    _served_span.set(None)  # the tool may call another server
    spans.annotate(span, {"mcp.method.name": "tools/call"})
    request, call_next = args
    return call_next(request)


async def _close(original: Function, query: Any, args: Args, kwargs: Kwargs) -> Any:
    if (session := getattr(query, _OURS, None)) is None:
        return await original(*args, **kwargs)
    if session.is_working or session.in_flight:  # the SDK gives the CLI seconds to exit, in which it would spend
        session.end()
    try:
        return await original(*args, **kwargs)
    finally:
        if (charged := session.end()) is not None:
            with anyio.move_on_after(_SECONDS_TO_CHARGE, shield=True):
                await finished(charged)


async def _client_query(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    if (session := getattr(getattr(client, "_query", None), _OURS, None)) is not None:
        session.refuse_if_capped()
        contained(session.expect_prompt)()
    return await original(*args, **kwargs)
