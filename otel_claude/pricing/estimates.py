"""How much a model writes: what to expect of an agent's next reply, and what to make of one whose usage never came."""

from __future__ import annotations

import string
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from ..formats.prompt import NO_CACHE, Prompt
from ..formats.reply import Reply, Usage
from .prefixes import Cached

TOKENS_A_SECOND = 100
"""How fast a model is taken to write out of our sight, until it has been timed."""
SHORTEST_GUESS = 1024
SHORTEST_EXPECTED = 4096
_MOST_NAMES = 1000
_FADING = 0.8
_WEIGHT_OF_LATEST = 0.7
_FEWEST_TO_LEARN_FROM, _SHORTEST_TO_TIME = 100, 0.2
_LOWEST_FACTOR, _HIGHEST_FACTOR = 0.25, 3
_DENSE = (string.digits + string.punctuation).encode() + bytes(range(0xE0, 0x100))


def text_tokens(text: bytes) -> float:
    """A token for every 3 bytes. Digits, punctuation and the first byte of a CJK character count twice."""
    return (2 * len(text) - len(text.translate(None, _DENSE))) / 3


class Output(Struct, frozen=True, gc=False):
    """The tokens of a reply whose usage never came."""

    likely: int
    """What it is charged for."""
    most: int = 0
    """What a run's cap assumes, if that is more."""


class Writer(Struct, frozen=True, gc=False):
    """What has been learned of a model. Nothing has, where a field is `None`."""

    factor: float | None = None
    """Its true tokens for each one of `text_tokens`."""
    speed: float | None = None

    def tokens(self, count: float) -> float:
        return count * (self.factor or 1)

    @property
    def tokens_a_second(self) -> float:
        return self.speed or TOKENS_A_SECOND

    def for_a_cap(self) -> Writer:
        """Learning never weakens a cap, since the next reply may be JSON where the last ones were prose."""
        return Writer(max(self.factor or 1, 1), max(self.tokens_a_second, TOKENS_A_SECOND))


class Progress(Struct, gc=False):
    """What has been seen of a stream's output."""

    answer: float = 0
    thought: float = 0
    """These two are by `text_tokens`. Thinking may be hidden or summarised, so it is timed too."""
    thinking_seconds: float = 0
    unseen_seconds: float = 0
    """How long the model may have written while the reader was away, beyond what has arrived since."""

    def tokens(self, writer: Writer, most_unseen: int) -> int:
        thinking = max(writer.tokens(self.thought), self.thinking_seconds * writer.tokens_a_second)
        unseen = min(most_unseen, self.unseen_seconds * writer.tokens_a_second)
        return round(writer.tokens(self.answer) + thinking + unseen)


class _Learned(Struct, gc=False):
    longest: int | None = None
    """Of an agent: its longest recent reply. That fades with each shorter one."""
    writer: Writer = Writer()
    """Of a model."""


class Estimator:
    """Learns from the replies that the API has counted. A lesson that two threads write at once may be lost."""

    def __init__(self) -> None:
        self._agents = lru_cache(_MOST_NAMES)(lambda agent: _Learned())
        self._models = lru_cache(_MOST_NAMES)(lambda model: _Learned())

    def note_length(self, agent: str | None, tokens: int) -> None:
        learned = self._agents(agent)
        learned.longest = max(tokens, int((learned.longest or 0) * _FADING))

    def longest(self, agent: str | None) -> int | None:
        return self._agents(agent).longest

    def unseen_rest(self, agent: str | None) -> int:
        """What is charged for the rest of a reply that is billed to its end, out of our sight."""
        return max(SHORTEST_GUESS, 2 * (self.longest(agent) or 0))

    def writer(self, model: str) -> Writer:
        return self._models(model).writer

    def note_stream(self, model: str, reply: Reply, seen: Progress, seconds: float | None) -> None:
        """`seconds` is how long the reply took, if its reader kept up."""
        if len(reply.usages) > 1 or reply.server_results:  # not all of its output and time are its own writing
            return
        writer, output = self.writer(model), reply.usages[-1].output
        thinking: float | None = reply.reasoning
        if seconds is not None and seconds >= _SHORTEST_TO_TIME and output >= _FEWEST_TO_LEARN_FROM:
            writer = replace(writer, speed=_blend(writer.speed, output / seconds))
            thinking = thinking or output * seen.thinking_seconds / seconds
        elif not thinking and (seen.thought or seen.thinking_seconds > _SHORTEST_TO_TIME):
            thinking = None
        if thinking is not None and seen.answer >= _FEWEST_TO_LEARN_FROM:
            factor = min(_HIGHEST_FACTOR, max(_LOWEST_FACTOR, (output - thinking) / seen.answer))
            writer = replace(writer, factor=_blend(writer.factor, factor))
        self._models(model).writer = writer


def _blend(known: float | None, latest: float) -> float:
    return latest if known is None else known + (latest - known) * _WEIGHT_OF_LATEST


def estimated_usages(reply: Reply, prompt: Prompt, known: Cached, output: int) -> tuple[Usage, ...]:
    """The reply's usage, with estimates in place of what it did not report."""
    *earlier, last = reply.usages
    if not last.prompt:
        cached, tokens = known.tokens, max(known.tokens, prompt.cautious - known.overestimate)
        written = 0 if prompt.ttl == NO_CACHE else tokens - cached
        last = replace(last, prompt=tokens, input=tokens - cached - written, cache_read=cached, cache_write=written)
    if not (reply.complete and last.output):
        last = replace(last, output=max(last.output, output))
    return (*earlier, last)
