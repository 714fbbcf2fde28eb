"""Every rule that refuses a turn, as pure functions. `tests/runs/test_rules.py` has the table of examples.

Each round that is answered moves a loop's `Streaks` on (`after_round`, `after_follow_up`). Before each turn they are
compared with the loop's limits (`loop_stop`, `depth_stop`), then come each enclosing run's (`run_stop`), then the size
of the prompt (`context_stop`). Those see numbers only, so the report can replay them over a run record. A limit of
`None` never refuses, and one of 0 always does.

| A round that                                 | stalled              | failed | seems_failed |
|----------------------------------------------|----------------------|--------|--------------|
| has something new                            | 0                    |        |              |
| equals one of the last 32                    | + 1, or less if slow |        |              |
| has only calls that are known to have failed |                      | + 1    | + 1          |
| has only failures, some of them inferred     |                      | 0      | + 1          |
| has a success                                |                      | 0      | 0            |
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..formats.drift import without_drift
from ..formats.results import Result, Status
from ..stop import Stop
from .limits import Limits

STALL_WINDOW = 32
PERSON_SECONDS = 2
"""No person reads a reply and writes back in less."""
SCHEDULE_SECONDS = 40
"""A check that runs once a minute pauses for longer."""
WAIT_TOOL_SECONDS = 10**0.5
"""The least that a call of the API's `wait` tool is taken to last, so that its repeat counts as a tenth."""
FEWEST_DOUBTFUL = 20
"""Failures that are inferred, or that come among successes, stop no loop before there are this many."""

_NO_RESULT = Result(Status.OK, False, 0, 0)
_NO_FAILURES: dict[int, int] = {}
_MOST_NAMED, _MOST_RESULTS = 4, 32
_LEAST_WEIGHT = 0.05
_ROUNDS_A_WAIT = 6
"""An agent may sleep in one round, and look at several things in the next ones."""


class Answer(Struct, frozen=True, gc=False):
    """A call with its result, as the rules and the observer see it."""

    tool: str
    """Empty for a follow-up message."""
    call: int
    """A digest of its name and input."""
    result: Result
    steady: int
    """The result's digest, without its drift."""
    repeats: int = 0
    """How often the loop has had this result from this call; 0 for a polling tool, like the next."""
    same_failures: int = 0
    """How often the call has now failed in this way, since it last succeeded."""
    is_polling: bool = False
    is_declared: bool = False
    timed: tuple[int, int] | None = None
    """When it began and ended, if it was timed exactly."""


class Streaks(Struct, frozen=True, gc=False):
    """How many rounds in a row a loop has gone wrong, in each way."""

    repeats: float = 0
    """The stalled rounds, each by its weight."""
    failed: int = 0
    seems_failed: int = 0
    same_failures: int = 0
    """The most among the last round's calls."""
    forced: int = 0
    waits: tuple[float, ...] = ()
    """The seconds that the last stalled rounds took."""
    recent: tuple[int, ...] = ()
    """The digests of the last rounds."""
    repeating: tuple[str, ...] = ()
    """The tools that the stalled rounds were made of."""
    failing: tuple[str, ...] = ()
    """The tools that the last round's failures point to."""

    @property
    def stalled(self) -> int:
        return int(self.repeats + 1e-6)  # twenty twentieths make one


NO_STREAKS = Streaks()


class Outcomes(Struct, frozen=True, gc=False):
    """Of one name and input. It is never changed, since a loop that is followed up twice is carried on by both."""

    exact: int
    """The digest of its last result."""
    steady: int
    """The same without drift."""
    times: dict[int, int]
    """How often it has had each result."""
    failures: dict[int, int]
    """The same for its failures since it last succeeded."""


def after_result(before: Outcomes | None, result: Result, now: float | None) -> Outcomes:
    """`now` is Unix time. Without it, results are compared exactly."""
    if before is not None and before.exact == result.digest:
        steady = before.steady
    elif now is not None and (before is not None or result.failed):  # most calls are made once: spare those
        steady = hash((without_drift(result.text, now), result.attached))
    else:
        steady = result.digest
    if before is None:
        return Outcomes(result.digest, steady, {steady: 1}, {steady: 1} if result.failed else _NO_FAILURES)
    failures = _once_more(before.failures, steady) if result.failed else _NO_FAILURES
    return Outcomes(result.digest, steady, _once_more(before.times, steady), failures)


def _once_more(counts: dict[int, int], digest: int) -> dict[int, int]:
    more = counts.copy()
    more[digest] = more.pop(digest, 0) + 1
    if len(more) > _MOST_RESULTS:
        del more[next(iter(more))]
    return more


def after_round(before: Streaks, answers: Sequence[Answer], waited: float = 0, forced: bool = False) -> Streaks:
    """`waited` is the seconds that its tools took."""
    pairs, tools, failures, polls = [], [], [], False
    for answer in answers:
        pairs.append((answer.call, answer.steady))
        tools.append(answer.tool)
        polls = polls or answer.is_polling
        if answer.result.failed and not (answer.is_polling and answer.result.status is Status.INFERRED):
            failures.append(answer)
    pairs.sort()
    digest = hash(tuple(pairs))
    recent, forced_rounds = (digest, *before.recent[: STALL_WINDOW - 1]), before.forced + 1 if forced else 0
    after = Streaks(forced=forced_rounds, recent=recent)
    if digest in before.recent and not polls:
        waits = (waited, *before.waits[: _ROUNDS_A_WAIT - 1])
        repeats, repeating = before.repeats + _weight(max(waits)), _few(*before.repeating, *tools)
        after = replace(after, repeats=repeats, waits=waits, repeating=repeating)
    if not failures:
        return after
    same_failures = max(answer.same_failures for answer in failures)
    if len(failures) < len(answers):
        failures = [answer for answer in failures if answer.same_failures == same_failures]
    elif any(answer.result.status is Status.INFERRED for answer in failures):
        after = replace(after, seems_failed=before.seems_failed + 1)
    else:
        after = replace(after, seems_failed=before.seems_failed + 1, failed=before.failed + 1)
    return replace(after, same_failures=same_failures, failing=_few(*(_quoted(answer.tool) for answer in failures)))


def _weight(seconds: float) -> float:
    """A repeat that the loop waited for may be a poll, so it counts less: a quarter after 2 s, and a ninth after 3."""
    return max(_LEAST_WEIGHT, 1 / max(1, seconds) ** 2)


def excused_share(pause: float, reply_repeats: bool) -> float:
    """How much of an exchange does not count, where the same words are sent again after `pause` seconds.

    At once they are a nudge. Later they are a person's, who has had a new answer, or else a scheduled check.
    """
    return max(0, pause) / (SCHEDULE_SECONDS if reply_repeats else PERSON_SECONDS)


def after_follow_up(before: Streaks, reply: int, words: int, cut_tool: str | None, waited: float) -> Streaks:
    """The reply and the words are a round. With no calls it says nothing of failures, unless `max_tokens` cut one."""
    after = after_round(before, [Answer("", reply, _NO_RESULT, words)], waited)
    is_cut = cut_tool is not None
    return replace(
        after,
        failed=before.failed + is_cut,
        seems_failed=before.seems_failed + is_cut,
        failing=before.failing if cut_tool is None else (f"{_quoted(cut_tool)}, cut off by max_tokens",),
    )


def loop_stop(limits: Limits, turns: int, streaks: Streaks, forces: bool) -> Stop | None:
    """`forces` says whether the request at hand forces a tool."""
    if limits.stalled_rounds is not None and streaks.stalled >= limits.stalled_rounds:
        return _stalled(limits.stalled_rounds, streaks)
    if limits.failed_rounds is not None and (stop := _failed(limits.failed_rounds, streaks)):
        return stop
    if forces and limits.forced_rounds is not None and streaks.forced >= limits.forced_rounds:
        what = f"tool_choice forced a tool {_counted(streaks.forced, 'round')} in a row, and forces one again"
        return _stop("forced_rounds", limits.forced_rounds, streaks.forced, what, ", or reset tool_choice to auto")
    if limits.turns is not None and turns >= limits.turns:
        return _stop("turns", limits.turns, turns, f"the loop has made {_counted(turns, 'turn')}")
    return None


def depth_stop(limits: Limits, depth: int, tool: str | None = None) -> Stop | None:
    """`depth` is how many tool calls the loop is inside, and `tool` is the innermost."""
    if limits.depth is not None and depth > limits.depth:
        through = "" if tool is None else f", the last through {_quoted(tool)}"
        return _stop("depth", limits.depth, depth, f"loops inside tool calls have gone {depth} deep{through}")
    return None


def run_stop(limits: Limits, tool_calls: int, seconds: float) -> Stop | None:
    if limits.tool_calls is not None and (tool_calls > limits.tool_calls or not limits.tool_calls):
        what = f"the run has made {_counted(tool_calls, 'tool call')}"
        return _stop("tool_calls", limits.tool_calls, tool_calls, what)
    if limits.seconds is not None and seconds >= limits.seconds:
        return _stop("seconds", limits.seconds, seconds, f"the run has taken {seconds:.1f} seconds")
    return None


def context_stop(limits: Limits, tokens: int) -> Stop | None:
    if limits.context_tokens is not None and (tokens > limits.context_tokens or not limits.context_tokens):
        what = f"the prompt is about {tokens:,} tokens"
        return _stop("context_tokens", limits.context_tokens, tokens, what, ", or shorten the history")
    return None


def _stalled(limit: int, streaks: Streaks) -> Stop:
    rounds = _counted(streaks.stalled, "round")
    names = [_quoted(tool) if tool else "a follow-up message" for tool in streaks.repeating]
    what = f"{rounds} in a row repeated earlier ones with the same results{_listed(names)}"
    if max(streaks.waits, default=0) > 1:
        what += ", not counting in full those that waited"
    cure = ", or stop sending that message" if "" in streaks.repeating else ", or list the tool in polling_tools"
    return _stop("stalled_rounds", limit, streaks.stalled, what, cure)


def _failed(limit: int, streaks: Streaks) -> Stop | None:
    doubtful = max(limit, FEWEST_DOUBTFUL)
    if (used := streaks.failed) >= limit:
        what, cure = f"every tool call failed in {_counted(used, 'round')} in a row", ""
    elif (used := streaks.seems_failed) >= doubtful:
        what, cure = (
            f"every tool result reported an error in {used} rounds in a row",
            ", or give instrument(is_failure=)",
        )
    elif (used := streaks.same_failures) >= doubtful:
        what, cure = f"one call has failed in the same way {used} times", ", or list the tool in polling_tools"
    else:
        return None
    return _stop("failed_rounds", limit, used, what + _listed(streaks.failing), cure)


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _quoted(tool: str) -> str:
    """The model may have made the name up."""
    return repr(tool[:64])


def _few(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))[:_MOST_NAMED]


def _listed(names: Sequence[str]) -> str:
    return f" ({', '.join(names)})" if names else ""


def _stop(reason: str, limit: float, used: float, what: str, other_cure: str = "") -> Stop:
    return Stop(reason, limit, used, f"Stopped: {what}. Limits({reason}={limit}) allows no more: raise it{other_cure}.")
