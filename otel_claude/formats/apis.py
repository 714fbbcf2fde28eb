"""The four formats that reach Claude, each with the way to the Messages shape, which is all that the engine reads."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import chat, converse, responses
from .encoding import Json, decode
from .messages import Reply, ToolUse, read_body, read_reply
from .stream import BedrockReader, BodyReader, EventReader

OnToolUse = Callable[[ToolUse], object]

_FRAME_NAME = re.compile(rb":(event|exception)-type\x07\x00(.)", re.DOTALL)


class Api(NamedTuple):
    read_request: Callable[[Json], Json]
    change_request: Callable[[Json, Json], Json]
    read_body: Callable[[bytes], Reply]
    stream_reader: Callable[[OnToolUse], BodyReader]


class _TranslatingReader(EventReader):
    def read(self, frame: bytes) -> None:
        for event in self._translate(frame):
            self._take(event)
            if event["type"] == "message_stop":  # the reply is whole, though it may name no model and no usage
                self.ended = self._complete = True

    def _translate(self, frame: bytes) -> list[Json]:
        raise NotImplementedError


class ConverseReader(_TranslatingReader, BedrockReader):
    stops_before_usage = True

    def _translate(self, frame: bytes) -> list[Json]:
        headers_end = 12 + int.from_bytes(frame[4:8])
        header = _FRAME_NAME.search(frame, 12, headers_end)
        name = frame[header.end() : header.end() + ord(header[2])].decode() if header else ""
        if header is None or header[1] == b"exception":
            return [{"type": "error", "error": {"type": name}}]
        return converse.read_event(name, decode(frame[headers_end:-4]))


class ChatReader(_TranslatingReader):
    def __init__(self, on_tool_use: OnToolUse, stream: type[chat.Stream] = chat.Stream) -> None:
        super().__init__(on_tool_use)
        self._stream = stream()
        self._is_kept_alive = False
        self._note_thinking(True)  # this format does not announce it, so all the time before the first content counts

    @property
    def has_begun(self) -> bool:
        return super().has_begun or self._is_kept_alive

    def _translate(self, frame: bytes) -> list[Json]:
        self._is_kept_alive |= frame.startswith(b":")
        data = b"\n".join([line[5:] for line in frame.splitlines() if line.startswith(b"data:")]).lstrip()
        if data.startswith(b"[DONE]"):
            return self._stream.end()
        chunk = decode(data)
        self._is_kept_alive |= "response" in chunk
        return self._stream.translate(chunk) if chunk else []


def _read_translated(translate: Callable[[Json], Json], marks: tuple[str, ...], raw: bytes) -> Reply:
    """A body with none of the `marks` is no reply, and is left unread."""
    body = decode(raw)
    message = translate(body) if any(map(body.get, marks)) else {}
    return read_reply(message, complete=bool(message))


MESSAGES = Api(dict, dict.__or__, read_body, EventReader)
INVOKE_MODEL = MESSAGES._replace(stream_reader=BedrockReader)
CONVERSE = Api(
    converse.read_request,
    converse.change_request,
    partial(_read_translated, converse.read_reply, ("output", "usage")),
    ConverseReader,
)
CHAT = Api(
    chat.read_request,
    chat.change_request,
    partial(_read_translated, chat.read_reply, ("choices", "usage", "error")),
    ChatReader,
)
RESPONSES = Api(
    responses.read_request,
    responses.change_request,
    partial(_read_translated, responses.read_reply, ("output", "usage", "error")),
    partial(ChatReader, stream=responses.Stream),
)
