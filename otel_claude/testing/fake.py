"""`FakeClaude`: plays a script, and keeps the bill."""

from __future__ import annotations

import itertools
import json
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from cachetools import LRUCache

from . import batches, billing, cache, model, reports, server, transports, wire
from .chat import ChatCompletions
from .converse import Converse
from .model import Event, events
from .responses import Responses
from .script import Call, Fail, Json, Reply, Request, Script, check_speed
from .wire import HttpRequest, Rejected, Response

if TYPE_CHECKING:
    import anthropic

_CLOUD_PATH = re.compile(
    r"/models?/(.+)[/:](invoke|invoke-with-response-stream|converse|converse-stream|rawPredict|streamRawPredict)$"
)
_MOST_THREADS = 20_000
_SCRIPTED_FAILURE = "A scripted failure."


class FakeClaude:
    """A Messages API that follows a script, in process or on a loopback port.

    Like the real one it streams, holds threads, caches prompts, honours `max_tokens` and `tool_choice`, and rejects a
    history with an unanswered `tool_use`. It also serves Message Batches, Bedrock, Vertex, Chat Completions
    and the Responses API.

    Args:
        script: The steps, one for each request, of which the last repeats; or a function from a `Request` to a step.
            A step is text, a `Call`, a list of those, a `Reply` or a `Fail`.
        relay: Rewrites each message and stream event on its way out, as a faulty relay would. `None` drops an event.
        check_history: `False` accepts any history.
        keep_requests: `False` leaves `requests` and the Admin API's reports empty, for long runs.
        tokens_per_second: The speed of every reply that has none of its own. Without one, a reply takes no time.
        hold_batches: `True` keeps each batch in progress until `end_batches()`.
        headers: More headers for each reply and failure, such as those of rate limits.
    """

    def __init__(
        self,
        script: Script = ("Done.",),
        *,
        relay: Callable[[Json], Json | None] | None = None,
        check_history: bool = True,
        keep_requests: bool = True,
        tokens_per_second: float | None = None,
        hold_batches: bool = False,
        headers: dict[str, str] | None = None,
    ) -> None:
        if isinstance(script, str | Call | Reply | Fail):
            script = [script]
        if not callable(script) and not script:
            raise ValueError("a script needs at least one step")
        check_speed(tokens_per_second)
        self.requests: list[Request] = []
        """Every request for a reply that arrived, rejected ones too."""
        self.headers = headers or {}
        self.report_lag = 0.0
        """The seconds by which the Admin API's reports are behind the bill."""
        self.request_count = 0
        self.most_in_flight = 0
        """The most requests that were being answered at once."""
        self._script, self._relay = script, relay or (lambda event: event)
        self._check_history, self._keep_requests = check_history, keep_requests
        self._tokens_per_second = tokens_per_second
        self._lock = threading.RLock()
        self._steps_taken = 0
        self._in_flight: set[object] = set()
        self._threads = LRUCache[str, Request](_MOST_THREADS)
        """By a reply's ID: its request, with the reply added."""
        self._cache, self._bill = cache.PromptCache(), billing.Bill(keep_requests)
        self._batches = batches.Batches(self._answer_in_batch, hold_batches)

    @property
    def usd(self) -> float:
        """The bill. A stream that is closed costs what had been written, except on Bedrock and Vertex."""
        return float(self._bill.total()[0])

    @property
    def tokens(self) -> int:
        """All billed input and output."""
        return self._bill.total()[1]

    @property
    def in_flight(self) -> int:
        """The requests whose response has been neither sent whole nor closed."""
        return len(self._in_flight)

    def client(self, **options: Any) -> anthropic.Anthropic:
        """A real SDK client that talks to this fake in process."""
        import anthropic

        return anthropic.Anthropic(**_client_options(self.http_client(), options))

    def async_client(self, **options: Any) -> anthropic.AsyncAnthropic:
        import anthropic

        return anthropic.AsyncAnthropic(**_client_options(self.async_http_client(), options))

    def http_client(self, library: ModuleType | None = None) -> Any:
        """For the `http_client=` of any sync SDK client. `library` is httpx or httpx2; by default, anthropic's."""
        http = library or transports.sdk_library()
        return http.Client(transport=transports.transport(http, self._respond), trust_env=False)

    def async_http_client(self, library: ModuleType | None = None) -> Any:
        http = library or transports.sdk_library()
        return http.AsyncClient(transport=transports.transport(http, self._respond), trust_env=False)

    def serve(self) -> AbstractContextManager[str]:
        """Listen on a free loopback port while entered, and give the base URL."""
        return server.serving(self._respond)

    def forget_threads(self) -> None:
        with self._lock:
            self._threads.clear()

    def expire_cache(self) -> None:
        self._cache = cache.PromptCache()

    def end_batches(self) -> None:
        """Work through every batch that is in progress."""
        self._batches.end_all()

    def _respond(self, http: HttpRequest) -> Response:
        path = _path(http)
        form = _format(path) if http.method == "POST" else None
        try:
            if form is not None:
                return self._answer(self._receive(http, _read(form, http.raw)), form)
            if path.endswith(reports.PATHS):
                return reports.respond(http, self._bill.items, self.report_lag)
            if batches.PATH in path:
                return self._batches.respond(http)
            if path.endswith("/v1/messages/count_tokens"):
                body = _read(wire.Messages(), http.raw)
                prompt = [body.get("system"), body.get("tools") or [], body.get("messages")]
                return wire.as_json(200, {"input_tokens": billing.count_tokens(prompt)})
            raise Rejected(404, f"FakeClaude does not serve {http.method} {path}.")
        except Rejected as rejection:
            return (form or wire.Messages()).refuse(rejection)

    def _receive(self, http: HttpRequest, body: Json) -> Request:
        previous = (body.get("thread") or {}).get("previous_message_id")
        with self._lock:
            held = self._threads.get(previous or "")
            messages = [*(held.messages if held else ()), *body.get("messages", ())]
            tools, system = (held.tools, held.system) if held else (body.get("tools") or [], body.get("system"))
            request = Request(body, http.raw, http.headers, _path(http), messages, tools, system)
            self.request_count += 1
            if self._keep_requests:
                self.requests.append(request)
        if previous and held is None:
            raise Rejected(404, "That thread is not known.", "thread_not_found")
        if held is not None and "tool_choice" in body and body["tool_choice"] != held.body.get("tool_choice"):
            raise Rejected(400, "tool_choice cannot change on a thread.")
        if not (request.messages and body.get("model") and isinstance(body.get("max_tokens"), int)):
            raise Rejected(400, "model, max_tokens and at least one message are required.")
        if self._check_history and (problem := model.history_problem(request.messages)):
            raise Rejected(400, problem)
        if held is None and cache.has_too_many_breakpoints(request):
            raise Rejected(400, "A maximum of 4 blocks with cache_control may be provided.")
        return request

    def _next_step(self, request: Request) -> Reply | Fail:
        if callable(self._script):
            step = self._script(request)
        else:
            with self._lock:
                self._steps_taken += 1
                step = self._script[min(self._steps_taken, len(self._script)) - 1]
        if isinstance(step, Fail):
            return step
        reply = step if isinstance(step, Reply) else Reply(step)
        return replace(reply, tokens_per_second=reply.tokens_per_second or self._tokens_per_second)

    def _answer(self, request: Request, form: wire.Messages) -> Response:
        ticket = object()
        with self._lock:
            self._in_flight.add(ticket)
            self.most_in_flight = max(self.most_in_flight, len(self._in_flight))
        try:  # a script may take its time, or wait for other requests
            step = self._next_step(request)
            response = self._fail(step, request, form) if isinstance(step, Fail) else self._reply(step, request, form)
        except BaseException:
            self._in_flight.discard(ticket)
            raise
        stop_billing = response.close

        def close() -> None:
            stop_billing()
            self._in_flight.discard(ticket)

        return replace(response, headers=response.headers | self.headers, close=close)

    def _fail(self, step: Fail, request: Request, form: wire.Messages) -> Response:
        if isinstance(step.how, int):
            response = form.refuse(Rejected(step.how, _SCRIPTED_FAILURE))
            response.headers["retry-after-ms"] = str(step.retry_after * 1000)
            return response
        self._bill.add(request, self._write(Reply(), request)[0])
        return Response(0, {}, delay=float("inf") if step.how == "timeout" else 0, drops=True)

    def _reply(self, reply: Reply, request: Request, form: wire.Messages) -> Response:
        message, output = self._write(reply, request)
        pace = billing.Pace(time.monotonic() + reply.delay, reply.tokens_per_second)
        is_stream = request.body.get("stream")
        if is_stream and not _CLOUD_PATH.search(request.path):
            self._bill.start(pace, request, message)
        else:
            self._bill.add(request, message)
        if not is_stream:
            relayed = self._relay(message)
            response = wire.as_json(200, relayed and form.write(relayed))
            return replace(response, delay=reply.delay + (pace.time_of(output.tokens) - pace.start))
        sent = self._as_scripted(events(message, output, pace), reply)
        return Response(
            200,
            {"content-type": form.stream_type},
            ((due, chunk) for due, event in sent for chunk in form.write_event(event)),
            delay=reply.delay,
            chunk_delay=reply.event_delay,
            drops=reply.cut_after is not None,
            close=lambda: self._bill.stop(pace),
        )

    def _as_scripted(self, written: Iterator[Event], reply: Reply) -> Iterator[Event]:
        sent: Iterator[Event] = ((due, out) for due, event in written if (out := self._relay(event)) is not None)
        if reply.error_after is not None:
            error = (0.0, Rejected(529, _SCRIPTED_FAILURE).body)
            sent = itertools.chain(_first(sent, reply.error_after), [error])
        return sent if reply.cut_after is None else _first(sent, reply.cut_after)

    def _answer_in_batch(self, creation: HttpRequest, params: Json) -> Json:
        try:
            request = self._receive(creation._replace(raw=json.dumps(params).encode()), params)
            if params.get("stream") or "speed" in params or not params["max_tokens"]:
                raise Rejected(400, "A batch takes no stream, no speed and no max_tokens of 0.")
            step = self._next_step(request)
            if isinstance(step, Fail) and step.how == "timeout":
                return {"type": "expired"}
            if isinstance(step, Fail):
                raise Rejected(step.how if isinstance(step.how, int) else 500, _SCRIPTED_FAILURE)
        except Rejected as rejection:
            return {"type": "errored", "error": rejection.body}
        message, _ = self._write(replace(step, usage={"service_tier": "batch"} | step.usage), request)
        self._bill.add(request, message)
        return {"type": "succeeded", "message": self._relay(message)}

    def _write(self, reply: Reply, request: Request) -> tuple[Json, model.Output]:
        output = model.write(reply, request)
        prompt = reply.input_tokens
        prompt = billing.count_tokens([request.system, request.tools, request.messages]) if prompt is None else prompt
        name = re.sub(r"^.*anthropic[./]|-v\d+(:\d+)?$", "", request.body["model"]).replace("@", "-")
        message: Json = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": name}
        message.update(content=output.content, stop_reason=output.stop_reason, stop_sequence=None)
        message.update(reply.fields)
        served: Json = {key: request.body[key] for key in ("speed", "inference_geo") if key in request.body}
        if output.thinking_tokens:
            served["output_tokens_details"] = {"thinking_tokens": output.thinking_tokens}
        with self._lock:
            message["usage"] = self._cache.usage(request, prompt, reply.delay) | {"output_tokens": output.tokens}
            message["usage"].update(served, **reply.usage)
            if request.body.get("thread"):
                history = [*request.messages, {"role": "assistant", "content": output.content}]
                self._threads[message["id"]] = replace(request, messages=history)
        return message, output


def _path(http: HttpRequest) -> str:
    return unquote(urlsplit(http.url).path)


def _format(path: str) -> wire.Messages | None:
    if cloud := _CLOUD_PATH.search(path):
        name, action = cloud.groups()
        kind = Converse if "converse" in action else wire.InvokeModel if "invoke" in action else wire.Vertex
        return kind(name, "stream" in action)
    if path.endswith("/chat/completions"):
        return ChatCompletions()
    if path.endswith("/responses"):
        return Responses()
    return wire.Messages() if path.endswith("/v1/messages") else None


def _read(form: wire.Messages, raw: bytes) -> Json:
    try:
        return form.read({**json.loads(raw)})
    except (ValueError, LookupError, TypeError) as error:
        raise Rejected(400, f"The body is not a valid request: {error!r}") from error


def _first(written: Iterator[Event], count: int) -> Iterator[Event]:
    """A negative count leaves out that many at the end."""
    return itertools.islice(written, count) if count >= 0 else iter(list(written)[:count])


def _client_options(http_client: object, options: Json) -> Json:
    return {"api_key": "fake", "base_url": "http://fake-claude.invalid", "http_client": http_client, **options}
