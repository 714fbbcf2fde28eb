"""Reads a reply from its bytes as they arrive, however they are split.

Nearly all of a stream is content deltas. They are set aside unparsed, and joined to their blocks in batches.
"""

from __future__ import annotations

import base64
import re
import time
from collections.abc import Callable
from itertools import pairwise

from ..pricing.estimates import text_tokens
from .encoding import Json, as_count, as_dict, as_list, as_text, decode, loads
from .messages import Reply, ToolUse, error_type, read_body, read_reply, read_tool_use

is_delta = re.compile(rb"event: ?content_block_delta\ndata:.*+\n\n").fullmatch
_EVENT_NAME = re.compile(rb"^event: ?(.*)$", re.MULTILINE)
_DATA = re.compile(rb"\ndata: ?(.*)")  # a literal start is found many times faster than ^
_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
_PLAIN_DELTAS = {
    block: (kind, key, re.compile(rb'_delta", ?"%b": ?"(.*)"' % key.encode()).findall)
    for block, kind, key in (
        ("text", "text_delta", "text"),
        ("thinking", "thinking_delta", "thinking"),
        ("tool_use", "input_json_delta", "partial_json"),
    )
}
"""For each kind of block, its usual delta, the key of that one's text, and a search for such texts.

Where another text follows in the event, what is found is not a valid string, and so the events are parsed after all.
"""
_INPUT_FIELDS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_TEXT_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "compaction_delta": "content"}


class BodyReader:
    """Reads a reply that is one JSON document."""

    ended = False
    """Whether the reply is whole, though the connection may still be open."""
    first_content_at: int | None = None
    skimming = False
    """While so, a chunk that `is_delta` may be appended to `deltas` in place of being read, with no lock held."""
    is_thinking = has_thought = False
    has_stop_reason = False
    stops_before_usage = False
    """Whether the event that callers take for the end comes before any usage."""
    has_input = False
    """Whether the API has said how large the prompt is."""
    answer_tokens = thought_tokens = 0.0
    """So far, by `text_tokens`."""

    def __init__(self, read_whole: Callable[[bytes], Reply] = read_body) -> None:
        self._read_whole = read_whole
        self._chunks: list[bytes] = []
        self.deltas: list[bytes] = []
        self.rest = bytearray()
        """The beginning of an event."""

    @property
    def has_begun(self) -> bool:
        """Whether what has come looks like a reply."""
        return bool(self._chunks and self.reply().source)

    def split(self, chunk: bytes) -> list[bytes]:
        """The events that this chunk completes, each of which is then to be `read`."""
        return [chunk]

    def read(self, frame: bytes) -> None:
        self._chunks.append(frame)
        self.answer_tokens += text_tokens(frame)

    def join_deltas(self) -> None:
        """Keep only the text of those that were set aside."""

    def reply(self) -> Reply:
        """The reply so far."""
        return self._read_whole(b"".join(self._chunks))


class EventReader(BodyReader):
    """Reads server-sent events. `on_tool_use` hears of each call as soon as it is whole."""

    def __init__(self, on_tool_use: Callable[[ToolUse], object]) -> None:
        super().__init__()
        self._on_tool_use = on_tool_use
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: list[Json] = []
        self._by_index: dict[object, Json] = {}
        self._open: set[object] = set()
        self._texts: dict[tuple[object, str], list[str]] = {}
        self._inputs: dict[object, list[str]] = {}
        self._complete = False
        self._error: str | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self._message or self._blocks or self._error or self.first_content_at)

    def split(self, chunk: bytes) -> list[bytes]:
        rest = self.rest
        is_one_event = chunk.find(b"\n\n") == len(chunk) - 2 > 0 and b"\r" not in chunk
        if is_one_event and not rest:
            return [chunk]
        searched = max(0, len(rest) - 2)
        rest += chunk
        return _cut_at(rest, [match.end() for match in _EVENT_END.finditer(rest, searched)])

    def read(self, frame: bytes) -> None:
        if self.ended:
            return
        if b"\r" in frame:
            frame = frame.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        named = None if frame.startswith(b"event: content_block_delta\n") else _EVENT_NAME.search(frame)
        if named is not None and named[1] != b"content_block_delta":
            self._handle(named[1].decode("latin-1"), decode(b"\n".join(_data(frame))))
        elif b"data:" in frame:
            self.deltas.append(frame if frame.startswith(b"event") else b"\n" + frame)
            self.first_content_at = self.first_content_at or time.time_ns()
        self.skimming = not (self.ended or self.first_content_at is None)

    def reply(self) -> Reply:
        self.join_deltas()
        for index in list(self._inputs):
            self._fill_input(index)
        self._fill_texts()
        content = self._blocks or as_list(self._message.get("content"))
        return read_reply({**self._message, "usage": self._usage, "content": content}, self._complete, self._error)

    def _take(self, event: Json) -> None:
        """An event that has been parsed already."""
        if self.ended:
            return
        if (name := as_text(event.get("type"))) == "content_block_delta":
            self.first_content_at = self.first_content_at or time.time_ns()
            self._add_delta(_index(event), as_dict(event.get("delta")))
        else:
            self._handle(name, event)

    def _handle(self, name: str, event: Json) -> None:
        if name == "content_block_start":
            self.join_deltas()
            self._open_block(_index(event), as_dict(event.get("content_block")))
        elif name == "content_block_stop":
            self.join_deltas()
            block = self._close_block(_index(event))
            if block.get("type") == "tool_use":
                self._on_tool_use(read_tool_use(block))
        elif name == "message_start":
            message = as_dict(event.get("message"))
            self._message = {**message, **self._message}
            self._usage = {**as_dict(message.get("usage")), **self._usage}
            self.has_input = any(as_count(self._usage.get(key)) for key in _INPUT_FIELDS)
            self._complete = self._complete or bool(message.get("stop_reason"))
        elif name == "message_delta":
            self._message.update({k: v for k, v in as_dict(event.get("delta")).items() if v is not None})
            self._update_usage(as_dict(event.get("usage")))
            self.has_stop_reason = bool(self._message.get("stop_reason"))
        elif name == "message_stop":
            self.ended = self._complete and bool(self._message.get("model"))  # else a relay may send the rest yet
        elif name == "error":
            self._error, self.ended = error_type(event.get("error")), True

    def _update_usage(self, usage: Json) -> None:
        """Counts are cumulative: the last one stands, unless it is null or a relay's zero."""
        usage = {key: value for key, value in usage.items() if value is not None}
        if not any(as_count(usage.get(key)) for key in _INPUT_FIELDS):
            usage = {key: value for key, value in usage.items() if key not in _INPUT_FIELDS}
        if as_count(usage.get("output_tokens")):
            self._complete = True
        elif usage.pop("output_tokens", None) == 0 and self.first_content_at is None:
            self._complete, usage["output_tokens"] = True, 0  # nothing was written, so the zero is true
        self._usage.update(usage)

    def _open_block(self, index: object, block: Json) -> None:
        if index in self._by_index:  # a relay used the index again
            self._close_block(index)
            self._fill_texts()
        self._blocks.append(block)
        self._by_index[index] = block
        self._open.add(index)
        kind = as_text(block.get("type"))
        self._note_thinking(kind.endswith("thinking"))
        if kind.endswith("tool_use"):
            self._inputs[index] = []
        elif kind == "fallback":
            self._message["model"] = as_dict(block.get("to")).get("model")

    def _close_block(self, index: object) -> Json:
        """The call at `index`, with its input in place; empty if no call is open there."""
        self._open.discard(index)
        self._note_thinking(False)
        if index not in self._inputs:
            return {}
        self._fill_input(index)
        del self._inputs[index]
        return self._by_index[index]

    def _note_thinking(self, is_thinking: bool) -> None:
        self.is_thinking, self.has_thought = is_thinking, self.has_thought or is_thinking

    def _fill_input(self, index: object) -> None:
        if text := "".join(self._inputs[index]):
            block, parsed = self._by_index[index], loads(text)
            block["input"] = parsed if isinstance(parsed, dict) else {}
            block.update(partial_json=text) if parsed is None else block.pop("partial_json", None)

    def _fill_texts(self) -> None:
        for (index, key), parts in self._texts.items():
            self._by_index[index][key] = as_text(self._by_index[index].get(key)) + "".join(parts)
        self._texts.clear()

    def join_deltas(self) -> None:
        if not (count := len(self.deltas)):
            return
        raw = b"".join(self.deltas[:count])
        del self.deltas[:count]  # another thread may have added more
        if len(self._open) == 1:  # nearly always text for the one open block, which needs no parsing of each event
            (index,) = self._open
            block = "tool_use" if index in self._inputs else as_text(self._by_index[index].get("type"))
            if block in _PLAIN_DELTAS:
                kind, key, find_all = _PLAIN_DELTAS[block]
                found = find_all(raw)
                if len(found) == count and (text := loads(b'"%b"' % b"".join(found))):
                    self._add_delta(index, {"type": kind, key: text})
                    return
        for event in _parse(raw):
            self._add_delta(_index(event), as_dict(event.get("delta")))

    def _add_delta(self, index: object, delta: Json) -> None:
        kind = as_text(delta.get("type"))
        if index not in self._by_index and kind in _TEXT_DELTAS:  # a relay dropped the start
            self._open_block(index, {"type": kind.removesuffix("_delta")})
        block = self._by_index.get(index, {})
        if index in self._inputs:
            self._inputs[index].append(part := as_text(delta.get("partial_json")))
            self.answer_tokens += text_tokens(part.encode(errors="replace"))
        elif kind in _TEXT_DELTAS:
            self._add_text(index, _TEXT_DELTAS[kind], as_text(delta.get(_TEXT_DELTAS[kind])))
        elif kind == "signature_delta":
            block["signature"] = delta.get("signature")
        elif kind == "citations_delta":
            block["citations"] = [*as_list(block.get("citations")), delta.get("citation")]

    def _add_text(self, index: object, key: str, text: str) -> None:
        self._texts.setdefault((index, key), []).append(text)
        tokens = text_tokens(text.encode(errors="replace"))
        if key == "thinking":
            self.thought_tokens += tokens
        else:
            self.answer_tokens += tokens


class BedrockReader(EventReader):
    """Reads AWS's binary frames, each of which carries one event as base64 inside JSON."""

    def split(self, chunk: bytes) -> list[bytes]:
        rest, ends, end = self.rest, [], 0
        rest += chunk
        while len(rest) - end >= (size := max(16, int.from_bytes(rest[end : end + 4]))):
            end += size
            ends.append(end)
        return _cut_at(rest, ends)

    def read(self, frame: bytes) -> None:
        self._take(_as_event(frame))


def _cut_at(data: bytearray, ends: list[int]) -> list[bytes]:
    """Takes the frames off the front."""
    if not ends:
        return []
    whole = bytes(data[: ends[-1]])
    del data[: ends[-1]]
    return [whole[start:end] for start, end in pairwise([0, *ends])]


def _as_event(frame: bytes) -> Json:
    headers_end = 12 + int.from_bytes(frame[4:8])
    encoded = decode(frame[headers_end:-4]).get("bytes")
    if not isinstance(encoded, str):
        return {"type": "error"} if b"exception" in frame[12:headers_end] else {}
    return decode(base64.b64decode(encoded))


def _index(event: Json) -> object:
    index = event.get("index")
    return index if isinstance(index, int | str) else None


def _data(events: bytes) -> list[bytes]:
    return _DATA.findall(b"\n" + events)


def _parse(events: bytes) -> list[Json]:
    parsed = loads(b"[%b]" % b",".join(_data(events)))  # in one go: a third of the time
    if parsed is None:  # some data spans lines, or is not JSON
        parsed = [loads(b"\n".join(_data(event))) for event in events.split(b"\n\n")]
    return [event for event in parsed if isinstance(event, dict)]
