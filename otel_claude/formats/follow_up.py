"""Whether a request carries an earlier reply: as its last assistant message, or as a summary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from .encoding import Json, as_dict, as_list, as_text, encode
from .history import LOOK_BACK
from .outline import Transcript, as_blocks
from .reply import Reply

_SAMPLES, _SAMPLE_LENGTH, _SAMPLES_NEEDED = 8, 24, 3
_SHORTEST_SUMMARY = 8


class Sequel(Struct, frozen=True, gc=False):
    """A request, read as a reply and the words that were added to it, in digests."""

    said: int
    """The reply's `mark`."""
    history: int
    """Everything before the reply."""
    prior: int
    """The block before the reply."""
    words: int
    first_words: int
    """The first block of them, which stays when a refused request is sent again with more."""
    has_reply: bool
    """Whether a message stands in the reply's place."""


class _Text(Struct, gc=False):
    text: str = ""


class _Content(Struct):
    content: list[_Text] = []


_decode = msgspec.json.Decoder(_Content).decode


def text_of(reply: Reply) -> str:
    if isinstance(reply.source, bytes):
        try:
            return "".join([block.text for block in _decode(reply.source).content])
        except (msgspec.MsgspecError, ValueError, RecursionError):
            pass
    return _joined(as_list(reply.message.get("content")))


def mark(text: str) -> int:
    """Of how a reply begins, since programs trim the replies that they keep, and join their blocks in many ways."""
    return hash("".join(text[:200].split())[:48])


BLANK = mark("")


def sequels(messages: Sequence[Any], transcript: Transcript) -> list[Sequel]:
    """The request as a follow-up to its last assistant message, and to a reply with no text to know it by."""
    last = len(messages) - 1
    if last < 1:
        return []
    latest = range(last, max(last - LOOK_BACK, -1), -1)
    replies = [at for at in latest if as_dict(messages[at]).get("role") == "assistant"]
    if last in replies:
        return []
    blank = _sequel(BLANK, transcript, last - 1 if last - 1 in replies else last, last)
    if not replies:
        return [blank]
    said = mark(_joined(as_blocks(messages[replies[0]].get("content"))))
    return [_sequel(said, transcript, replies[0], replies[0] + 1), blank]


def earlier_replies(messages: Sequence[Any], transcript: Transcript) -> Iterator[int]:
    """A digest of each of the assistant's messages with the history before it, the latest first."""
    for at in range(len(messages) - 1, 0, -1):
        if as_dict(messages[at]).get("role") == "assistant" and (start := transcript.start_of(at)):
            yield hash((transcript.blocks[start - 1].prefix, mark(_joined(as_blocks(messages[at].get("content"))))))


def on_thread(previous_message_id: str, transcript: Transcript) -> Sequel:
    """A thread names the reply, and its request has only the words."""
    return _sequel(hash(previous_message_id), transcript, 0, 0)


def _sequel(said: int, transcript: Transcript, reply_at: int, words_at: int) -> Sequel:
    start = transcript.start_of(reply_at)
    words = tuple([block.digest for block in transcript.blocks[transcript.start_of(words_at) :]])
    history, prior = (transcript.blocks[start - 1].prefix, transcript.blocks[start - 1].digest) if start else (0, 0)
    return Sequel(said, history, prior, hash(words), hash(words[:1]), reply_at < words_at)


def _joined(blocks: Sequence[Any]) -> str:
    return "".join([as_text(as_dict(block).get("text")) for block in blocks])


def samples_of(text: str) -> tuple[bytes, ...]:
    """Enough of a reply to know it by, where a program has cut a part out of it or wrapped it in words of its own."""
    text = text.strip()
    if len(text) < _SHORTEST_SUMMARY:
        return ()
    starts = [max(0, len(text) - _SAMPLE_LENGTH) * number // (_SAMPLES - 1) for number in range(_SAMPLES)]
    return tuple(encode(text[start : start + _SAMPLE_LENGTH])[1:-1] for start in starts)


def quotes_any(body: Json, replies: Sequence[tuple[bytes, ...]]) -> bool:
    """`replies` have been through `samples_of`."""
    prompt = encode((body.get("system"), body.get("messages")))
    return any(sum(sample in prompt for sample in samples) >= _SAMPLES_NEEDED for samples in replies)
