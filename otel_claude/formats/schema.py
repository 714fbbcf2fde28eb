"""The fields of a reply that we read, as the API spells them. Decoding skips the rest."""

from functools import cache
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Struct

Count = Annotated[int, msgspec.Meta(ge=0, lt=10**12)]
S = TypeVar("S", bound=Struct)


class CacheCreation(Struct, gc=False):
    ephemeral_5m_input_tokens: Count = 0
    ephemeral_1h_input_tokens: Count = 0


class OutputDetails(Struct, gc=False):
    thinking_tokens: Count = 0


class ServerToolUse(Struct, gc=False):
    web_search_requests: Count = 0


class Usage(Struct, frozen=True):
    """A reply's usage, or one entry of its `iterations`."""

    type: str = ""
    model: str | None = None
    input_tokens: Count = 0
    output_tokens: Count = 0
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_creation: CacheCreation | None = None
    output_tokens_details: OutputDetails | None = None
    server_tool_use: ServerToolUse | None = None
    speed: str | None = None
    inference_geo: str | None = None
    iterations: "list[Usage] | None" = None
    cost: Any = None
    """This and the next two are a relay's."""
    is_byok: Any = None
    cost_details: Any = None


class Block(Struct):
    type: str = ""
    id: str = ""
    name: str = ""
    text: str = ""
    thinking: str = ""
    input: Any = None
    tool_use_id: str = ""
    is_error: Any = None
    content: Any = None
    caller: Any = None
    trigger: Any = None


class Message(Struct):
    type: str = ""
    id: str = ""
    model: str = ""
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None
    content: list[Block] = []
    usage: Usage = Usage()
    diagnostics: Any = None
    error: Any = None


decode = msgspec.json.Decoder(Message, strict=False).decode


def salvage(value: object, kind: type[S]) -> S:
    """`value` as a `kind`, with a default in place of each field that makes no sense."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        given = value if isinstance(value, dict) else {}
    kept: dict[str, Any] = {}
    for name, annotation, inner in _fields(kind):
        found = given.get(name)
        if inner is not None and name in ("content", "iterations"):
            kept[name] = [salvage(item, inner) for item in found] if isinstance(found, list) else []
        elif inner is not None:
            kept[name] = salvage(found, inner)
        else:
            try:
                kept[name] = msgspec.convert(found, annotation, strict=False)
            except (msgspec.ValidationError, UnicodeError):
                continue
    return kind(**kept)


@cache
def _fields(kind: type[Struct]) -> list[tuple[str, Any, type[Struct] | None]]:
    return [(field.name, field.type, _struct_in(field.type)) for field in msgspec.structs.fields(kind)]


def _struct_in(annotation: Any) -> type[Struct] | None:
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return annotation
    return next(filter(None, map(_struct_in, get_args(annotation))), None)
