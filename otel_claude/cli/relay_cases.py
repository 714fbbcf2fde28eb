"""The cases that a relay must pass.

The model is asked for the codes of lockers. Only the tool's results hold them, so an answer with the right code for
each locker shows that the calls came out whole and that the results went back in under the right IDs.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import anthropic
from msgspec import Struct

from ..clients.anthropic.http import http
from ..formats.encoding import Json, as_count, as_dict, as_list, as_text
from ..formats.messages import read_usage

MOST_REQUESTS, MAX_TOKENS = 6, 1024
MOST_INPUT_TOKENS = 1500 + MAX_TOKENS
"""The prompt and the tool, generously, and the first reply sent back."""
TOOL = "get_locker_code"
_DEFINITION = {
    "name": TOOL,
    "description": "Gives the code of one locker in a demonstration gym.",
    "input_schema": {
        "type": "object",
        "properties": {"locker": {"type": "string", "description": "The locker's colour, in lower case."}},
        "required": ["locker"],
    },
}
_EVENTS = ("message_start", "content_block_start", "content_block_stop", "message_delta", "message_stop")
_STATUS_HINTS = {
    401: "Check the key.",
    403: "Check that the key may use this model.",
    404: "Check --model, and that the base URL does not end in /v1.",
    429: "Try again later.",
    529: "Try again later.",
}
_LONGEST_QUOTE = 200

Verdict = Literal["pass", "fail", "inconclusive", "skipped"]


class Result(Struct):
    case: str
    verdict: Verdict
    cause: str


class _Broken(Exception):
    pass


class _Undecided(Exception):
    pass


class Trial:
    def __init__(self, client: anthropic.Anthropic, model: str) -> None:
        self._client, self._model = client, model
        self._replies: list[tuple[Json, bool]] = []
        """Each with whether it was streamed."""
        self._ids: set[str] = set()

    def results(self) -> Iterator[Result]:
        yield _judge("one tool", lambda: self._round_trip(["red"], streamed=False))
        later: dict[str, Callable[[], str]] = {
            "parallel tools": lambda: self._round_trip(["green", "blue"], streamed=False),
            "streamed tools": lambda: self._round_trip(["yellow"], streamed=True),
            "usage": self._usage,
        }
        has_replied = bool(self._replies)
        for case, attempt in later.items():
            yield _judge(case, attempt) if has_replied else Result(case, "skipped", "The first request failed.")

    def _round_trip(self, lockers: Sequence[str], streamed: bool) -> str:
        how = "Call the tool for all of them at once, in one reply." if len(lockers) > 1 else "Use the tool."
        ask = f"Get the code of each of these lockers: {', '.join(lockers)}. {how}"
        messages: list[Json] = [{"role": "user", "content": f"{ask} Then answer only with lines of colour=code."}]
        reply = self._ask(messages, streamed)
        calls = _checked_calls(reply, lockers)
        if len(set(calls.values())) < len(lockers):
            raise _Undecided("Only one locker was asked for, which may have been the model's own choice.")
        codes = {locker: f"K{secrets.token_hex(3).upper()}" for locker in lockers}
        results = [{"type": "tool_result", "tool_use_id": id, "content": codes[locker]} for id, locker in calls.items()]
        # In reverse, so that a relay that pairs them by position is caught.
        messages += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results[::-1]}]
        try:
            answer = self._ask(messages, streamed)
        except _Broken as problem:
            raise _Broken(f"Sending the results failed. {problem}") from None
        _check_answer(answer, codes)
        is_reused, self._ids = bool(self._ids & calls.keys()), self._ids | calls.keys()
        done = "Each result reached its own call." if len(calls) > 1 else "The call and its result came through."
        return done + " It reuses IDs from reply to reply, so never key anything by them." * is_reused

    def _usage(self) -> str:
        for reply, streamed in self._replies:
            usage = as_dict(reply.get("usage"))
            counts = {"input": read_usage(usage).prompt, "output": as_count(usage.get("output_tokens"))}
            if counts["output"] == 1 and _blocks(reply, "tool_use"):  # message_start's count, never brought up to date
                counts["output"] = 0
            if lacking := [kind for kind, count in counts.items() if not count]:
                which = "streamed reply" if streamed else "reply"
                raise _Broken(f"A {which} has no true count of {' or '.join(lacking)} tokens, so its cost is a guess.")
        return f"All {len(self._replies)} replies count their input and output tokens."

    def _ask(self, messages: list[Json], streamed: bool) -> Json:
        # No forced tool_choice, which some models reject.
        request: Json = {"model": self._model, "max_tokens": MAX_TOKENS, "tools": [_DEFINITION], "messages": messages}
        try:
            message = self._stream(request) if streamed else self._client.messages.create(**request)
        except anthropic.APIStatusError as error:
            said = as_text(as_dict(as_dict(error.body).get("error")).get("message")) or error.message
            hint = _STATUS_HINTS.get(error.status_code, "")
            what = "The stream ended in an error" if error.status_code == 200 else f"HTTP {error.status_code}"
            raise _Broken(f"{what}: {self._quote(said)}. {hint}".strip()) from None
        except (anthropic.APITimeoutError, http.TimeoutException):
            raise _Broken(f"There was no answer within {self._client.timeout} seconds.") from None
        except (anthropic.APIConnectionError, http.TransportError) as error:
            raise _Broken(f"The connection failed: {self._quote(str(error.__cause__ or error))}.") from None
        except _Broken:
            raise
        except Exception as error:  # the SDK trusts a reply's shape, and a wrong one can raise anything
            raise _Broken(
                f"The SDK cannot read the reply: {type(error).__name__}: {self._quote(str(error))}."
            ) from None
        reply = message.to_dict(exclude_none=True, warnings=False) if isinstance(message, anthropic.BaseModel) else {}
        if said := as_text(as_dict(reply.get("error")).get("message")):
            raise _Broken(f"HTTP 200 came with an error: {self._quote(said)}.")
        if not isinstance(reply.get("content"), list):
            raise _Broken("The reply is not a Messages API message. Check the base URL, and the relay's protocol.")
        self._replies.append((reply, streamed))
        return reply

    def _stream(self, request: Json) -> Any:
        with self._client.messages.stream(**request) as stream:
            seen = {event.type for event in stream}
            if not seen:
                raise _Broken("The reply has no stream events: the relay may not stream.")
            if lacking := [kind for kind in _EVENTS if kind not in seen]:
                raise _Broken(f"The stream lacks {' and '.join(lacking)}.")
            return stream.get_final_message()

    def _quote(self, text: str) -> str:
        """A relay's error can repeat the key."""
        for secret in filter(None, (self._client.api_key, self._client.auth_token, self._client.base_url.password)):
            text = text.replace(secret, "[hidden]")
        return text[:_LONGEST_QUOTE].rstrip(". ")


def _judge(case: str, attempt: Callable[[], str]) -> Result:
    try:
        return Result(case, "pass", attempt())
    except _Broken as problem:
        return Result(case, "fail", str(problem))
    except _Undecided as reason:
        return Result(case, "inconclusive", str(reason))


def _blocks(reply: Json, kind: str) -> list[Json]:
    return [block for block in map(as_dict, as_list(reply["content"])) if block.get("type") == kind]


def _checked_calls(reply: Json, lockers: Sequence[str]) -> dict[str, str]:
    """The locker that each call asks for, by the call's ID."""
    calls, stop_reason = _blocks(reply, "tool_use"), reply.get("stop_reason")
    if stop_reason in ("refusal", "max_tokens"):
        raise _Broken(f"The reply ended with {stop_reason}, so nothing is proven. Try again, or try another --model.")
    if not calls and stop_reason == "tool_use":
        raise _Broken("stop_reason is tool_use, but the tool_use blocks are missing.")
    if not calls:
        raise _Broken("The model called no tool: the relay may drop `tools`, or turn calls into text.")
    if stop_reason != "tool_use":
        raise _Broken(f"stop_reason is {stop_reason!r:.40} and not 'tool_use', so a loop would end too soon.")
    asked: dict[str, str] = {}
    for call in calls:
        id, locker = as_text(call.get("id")), as_text(as_dict(call.get("input")).get("locker")).strip().lower()
        if not id:
            raise _Broken("A call has no ID, so its result cannot be matched to it.")
        if id in asked:
            raise _Broken(f"Two calls have the one ID {id!r:.60}, so their results cannot be told apart.")
        if call.get("name") != TOOL:
            raise _Broken(f"A call names the tool {call.get('name')!r:.60} and not {TOOL!r}.")
        if locker not in lockers:
            raise _Broken(f"A call's input is {call.get('input')!r:.80} and not like {{'locker': {lockers[0]!r}}}.")
        asked[id] = locker
    return asked


def _check_answer(answer: Json, codes: dict[str, str]) -> None:
    text = "\n".join(as_text(block.get("text")) for block in _blocks(answer, "text"))
    if lost := [locker for locker, code in codes.items() if code not in text]:
        raise _Broken(f"The answer lacks the result for the {lost[0]} locker: the relay may drop tool_result blocks.")
    for locker, code in re.findall(rf"({'|'.join(codes)})\W*({'|'.join(codes.values())})", text, re.IGNORECASE):
        if codes[locker.lower()] != code.upper():
            raise _Broken("The results were swapped: the relay pairs them with calls by position, not by ID.")
