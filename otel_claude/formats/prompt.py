"""Reads a request's prompt and history, in three steps.

1. `read_tail` looks at the last few messages for what links the request to an earlier reply.
2. `read_transcript` makes an outline of all of them: the source, size and digest of each block, and no content. Earlier
   messages can change, so each is compared by digest with the last turn's, and read only from the first difference on.
3. `estimate` says how many tokens the prompt holds: a likely figure for the context limit, and a cautious one for
   money. A loop's first prompt is estimated by its size. Each later one is the last prompt as the API counted it, plus
   the last reply, plus what is new or has grown.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any

from cachetools import LRUCache, cached
from msgspec import Struct
from msgspec.structs import astuple, replace

from .. import forks
from .encoding import Json, as_count, as_dict, as_list, as_text, digests_of, encode, encode_sorted, field
from .messages import SERVER_CALLS, Request, read_tool_use
from .pdf import count_pages

NO_CACHE, FIVE_MINUTES, ONE_HOUR = 0, 1, 2
MOST_BYTES, PROSE_BYTES, LIKELY_BYTES, CAUTIOUS_BYTES = 6, 4, 3, 2
"""Bytes of JSON for each token."""
MOST_PLAUSIBLE_BYTES, FEWEST_PLAUSIBLE_BYTES = 12, 1
"""Past these, the API has counted something other than what the request shows."""
UNSEEN_TOKENS = 1000
"""For the API's own preamble, for tools above all."""
SYSTEM, TOOL_DEFINITIONS, USER, ASSISTANT, OTHER = "system", "tool_definitions", "user", "assistant", "other"
TOOL_PREFIX = "tool:"
LOOK_BACK = 12
"""How many messages may follow a fresh tool result."""

_lock = forks.leaf_lock()
"""Guards the tables of what has been read before."""


# The end of a history


class OneShotContent(Exception):
    """A message's content is an iterator, which reading would use up."""


class Tail(Struct, frozen=True):
    """The clues that link a request to an earlier reply."""

    opening: int = 0
    """A fingerprint of the conversation's first message."""
    result_ids: Sequence[str] = ()
    result_at: int = -1
    is_latest: bool = False
    """Whether the assistant has said nothing since those results."""
    resumes: str | None = None
    """The `pause_mark` of the assistant message that the history ends with."""
    ignored_tool: str | None = None
    """A tool that the assistant last asked for, where no result at all follows."""
    words: int = 0
    """A fingerprint of what the user wrote or attached with those results or after them."""
    has_new_message: bool = False
    """Whether a user message without results follows them."""


def read_tail(messages: Sequence[Any]) -> Tail:
    """Works on messages as the user wrote them, before the SDK has made them plain."""
    if not messages:
        return Tail()
    last, first_content = len(messages) - 1, parts(messages[0])[1]
    opening = _digest_of_text(first_content)
    if not last and type(first_content) is str:
        return Tail(opening)
    resumes = ignored = next_role = None
    words, is_latest, has_new_message = 0, True, False
    for at in range(last, max(last - LOOK_BACK, -1), -1):
        role, content = parts(messages[at])
        blocks = () if isinstance(content, str) else content
        if role != "assistant":
            ids = _result_ids(blocks)
            if at and (not ids or len(ids) < len(blocks)):
                words = hash((words, _digest_of_text(content), *map(_digest_of_source, blocks)))
            if ids:
                return Tail(opening, ids, at, is_latest, resumes, ignored, words, has_new_message)
            has_new_message = has_new_message or role == "user"
        elif at == last:
            calls = [as_text(field(block, "id")) for block in blocks if field(block, "type") in SERVER_CALLS]
            resumes = pause_mark(calls[-1] if calls else "")
        elif is_latest and next_role != "assistant":
            is_latest = False
            ignored = next((as_text(field(b, "name")) for b in blocks if field(b, "type") == "tool_use"), None)
        next_role = role
    return Tail(opening, resumes=resumes, ignored_tool=ignored)


def earlier_tails(messages: Sequence[Any], tail: Tail) -> Iterator[Tail]:
    """The tail as it would be without the last results, and without the ones before those, and so on."""
    for at in range(tail.result_at - 1, max(tail.result_at - LOOK_BACK, -1), -1):
        if ids := _result_ids(blocks_of(messages[at])):
            yield replace(tail, result_ids=ids, result_at=at)


def asked_signature(messages: Sequence[Any], call_id: str, before: int) -> int | None:
    """The name and input of the call that a result answers, if the history shows them."""
    for at in range(before - 1, max(before - LOOK_BACK, -1), -1):
        for block in blocks_of(messages[at]):
            if field(block, "type") == "tool_use" and as_text(field(block, "id")) == call_id:
                return read_tool_use(block).signature
    return None


def whole_mark(body: Json, messages: Sequence[Any]) -> int:
    """A fingerprint of a whole conversation, which takes time in proportion to it."""
    return hash(encode_sorted((body.get("system") or None, messages)))


def pause_mark(last_server_call: str) -> str:
    return "\0paused " + last_server_call


def parts(message: Any) -> tuple[Any, str | Sequence[Any]]:
    """A message's role and its content."""
    if type(message) is dict:
        role, content = message.get("role"), message.get("content")
    else:
        role, content = field(message, "role"), field(message, "content")
    if type(content) is list or isinstance(content, (str, Sequence)):
        return role, content
    if isinstance(content, Iterator):
        raise OneShotContent
    return role, ()


def blocks_of(message: Any) -> Sequence[Any]:
    """There are none in content that is a string."""
    content = parts(message)[1]
    return () if isinstance(content, str) else content


def _result_ids(blocks: Sequence[Any]) -> list[str]:
    ids = []
    for block in blocks:
        if type(block) is dict:
            kind, call_id = block.get("type"), block.get("tool_use_id")
        else:
            kind, call_id = field(block, "type"), field(block, "tool_use_id")
        if kind == "tool_result":
            ids.append(call_id if isinstance(call_id, str) else "")
    return ids


def _digest_of_text(content: str | Sequence[Any]) -> int:
    # Python keeps a string's hash, so a long first message is read once. Cache markers come and go: leave them out.
    if isinstance(content, str):
        return hash((content,))
    return hash(tuple([as_text(field(block, "text")) for block in content]))


def _digest_of_source(block: Any) -> int:
    source = field(block, "source")
    return hash(tuple(as_text(field(source, name)) for name in ("data", "url", "file_id"))) if source else 0


# The outline of a prompt

_IMAGE, _PDF_PAGE = (1600, 4800), (2300, 4600)
"""Likely and cautious tokens."""
_ROLE_BYTES, _TEXT_BYTES = 8, len('{"type":"text","text":""}')
_SOURCES = {"user": USER, "assistant": ASSISTANT, "system": SYSTEM}
_CALLS = ("tool_use", *SERVER_CALLS)
_FLAT = ("text", "tool_use", "tool_result", "thinking")
"""The usual blocks. Unless their content is a list, they hold no others."""
_LONGEST_NAME = 128
_MARKED_LENGTH = 200


class Block(Struct, frozen=True, gc=False):
    source: str
    """Who it is paid for: `system`, `user`, `tool:NAME` and so on."""
    position: int
    """Its message's index, or its own among the tools or in the system prompt."""
    digest: int
    """Of its content, without cache markers."""
    prefix: int
    """A digest of the blocks up to and with this one."""
    size: int
    """Bytes of JSON. Media, and what the API adds, count as the bytes of text that has as many tokens."""
    margin: int = 0
    """Tokens that the cautious estimate adds for media."""


class Breakpoint(Struct, frozen=True, gc=False):
    at: int
    """The index of the block that has the cache marker."""
    ttl: int


class Outline(Struct, frozen=True, gc=False):
    blocks: tuple[Block, ...] = ()
    breakpoints: tuple[Breakpoint, ...] = ()
    size: int = 0
    margin: int = 0

    @property
    def digest(self) -> int:
        return self.blocks[-1].prefix if self.blocks else 0

    def shared_with(self, other: Outline) -> int:
        """How many blocks both begin with."""
        mine, theirs = self.blocks, other.blocks
        most = min(len(mine), len(theirs))
        if not most or mine[most - 1].prefix == theirs[most - 1].prefix:
            return most
        return bisect_left(range(most), True, key=lambda at: mine[at].prefix != theirs[at].prefix)

    def start_of(self, position: int) -> int:
        """The index of a message's first block."""
        return bisect_left(self.blocks, position, key=_position)


class Transcript(Outline, frozen=True, gc=False):
    """The outline of the messages that the API reads: it drops those before a summary."""

    digests: tuple[int, ...] = ()
    """Of each message, as it was sent."""
    deferred: Mapping[str, int] = {}
    """The sizes that its references to tools were given."""
    replies: tuple[int, ...] = ()
    """The indexes of the assistant's messages."""
    marks: tuple[tuple[int, int], ...] = ()
    """For each of those, the digest of the blocks before it, and the `mark` of its text."""
    last_reply: tuple[int, int] = (0, 0)
    """The indexes of the blocks at which the last of those begins and ends."""


NO_TRANSCRIPT = Transcript()
_position, _size, _margin = attrgetter("position"), attrgetter("size"), attrgetter("margin")


def read_transcript(messages: list[Any], earlier: Transcript, deferred: Mapping[str, int]) -> Transcript:
    """`earlier` only saves time: the result is the same with any other."""
    question = messages[0] if len(messages) == 1 else None
    if type(question) is dict and question.get("role") == "user" and type(question.get("content")) is str:
        return _lone_question(question["content"])
    # A lone message is seldom followed by more, and may be large.
    digests = digests_of(messages) if len(messages) > 1 else ()
    first = kept = 0
    if earlier.digests and deferred == earlier.deferred:
        changed = compress(count(), map(ne, digests, earlier.digests))
        unchanged = next(changed, min(len(digests), len(earlier.digests)))
        digests = earlier.digests[:unchanged] + digests[unchanged:]  # the same numbers, kept only once
        if kept := earlier.start_of(unchanged):
            first = unchanged
    writer = _Writer(earlier, kept, deferred)
    kept_replies = bisect_left(earlier.replies, first)
    replies, marks = list(earlier.replies[:kept_replies]), list(earlier.marks[:kept_replies])
    callers: dict[str, str] = {}
    unread = map(messages.__getitem__, range(first - 1, -1, -1))
    for position in range(first, len(messages)):
        role, content = parts(messages[position])
        blocks, history = as_blocks(content), writer.prefix
        speaker = _SOURCES.get(role, OTHER) if isinstance(role, str) else OTHER
        text = ""
        for block in blocks:
            source = speaker
            kind = block.get("type") if type(block) is dict else None
            if kind == "text":
                if speaker is ASSISTANT and len(text) < _MARKED_LENGTH:
                    text += as_text(block.get("text"))
            elif kind in _CALLS:
                source = callers[str(block.get("id"))] = tool_source(block.get("name"))
            elif type(kind) is str and kind.endswith("tool_result"):
                call_id = str(block.get("tool_use_id"))
                source = callers.get(call_id) or _caller(call_id, callers, unread)
            elif kind == "compaction" and block.get("content"):
                writer = _Writer(NO_TRANSCRIPT, 0, deferred)
            if kind in _FLAT and "cache_control" not in block and type(block.get("content", "")) is str:
                writer.add_flat(source, position, block, _ROLE_BYTES)
            else:
                writer.add(source, position, block, _ROLE_BYTES)
        if speaker is ASSISTANT:
            replies.append(position)
            marks.append((history, mark(text)))
    outline, last_reply = writer.outline(), (0, 0)
    if replies:
        last_reply = outline.start_of(replies[-1]), outline.start_of(replies[-1] + 1)
    blocks, breakpoints, size, margin = astuple(outline)
    return Transcript(blocks, breakpoints, size, margin, digests, deferred, tuple(replies), tuple(marks), last_reply)


def _lone_question(text: str) -> Transcript:
    """The commonest request needs no encoding, which would only add a byte for each character that is escaped."""
    size = len(text.encode(errors="replace")) + _TEXT_BYTES + _ROLE_BYTES
    digest = hash((USER, text))
    return Transcript((Block(USER, 0, digest, hash((0, digest)), size),), (), size)


def mark(text: str) -> int:
    """Of how a reply begins, since programs trim the replies that they keep, and join their blocks in many ways."""
    return hash(text[:_MARKED_LENGTH].strip().replace(" ", "").replace("\n", "").replace("\r", "")[:48])


def size_of(blocks: Sequence[Block]) -> int:
    return sum(map(_size, blocks))


def cautious_tokens(blocks: Sequence[Block]) -> int:
    return size_of(blocks) // CAUTIOUS_BYTES + sum(map(_margin, blocks))


def tool_source(name: object) -> str:
    return TOOL_PREFIX + name[:_LONGEST_NAME] if isinstance(name, str) else TOOL_PREFIX


def marker_ttl(marker: object) -> int:
    return NO_CACHE if not marker else ONE_HOUR if field(marker, "ttl") == "1h" else FIVE_MINUTES


def as_blocks(content: object) -> Sequence[Any]:
    """The API takes a string for one block of text."""
    if isinstance(content, (list, tuple)):
        return content
    return [{"type": "text", "text": content}] if content else []


class _Writer:
    """Adds blocks to the first `kept` of an earlier outline."""

    __slots__ = ("_breakpoints", "_deferred", "_kept", "_margin", "_new", "_size", "prefix")

    def __init__(self, earlier: Outline, kept: int, deferred: Mapping[str, int]) -> None:
        self._kept, self._deferred = earlier.blocks[:kept], deferred
        self._new: list[Block] = []
        self._breakpoints: tuple[Breakpoint, ...] = ()
        self._size = self._margin = self.prefix = 0
        if not kept:
            return
        self._size, self._margin, self.prefix = earlier.size, earlier.margin, self._kept[-1].prefix
        for dropped in earlier.blocks[kept:]:
            self._size -= dropped.size
            self._margin -= dropped.margin
        if earlier.breakpoints:
            self._breakpoints = tuple(point for point in earlier.breakpoints if point.at < kept)

    def add(self, source: str, position: int, content: Any, extra: int = 0) -> None:
        """`extra` is added to the size that the content shows."""
        content, ttl = _unmarked(content)
        if ttl:
            self._breakpoints += (Breakpoint(len(self._kept) + len(self._new), ttl),)
        margin = 0
        for more_size, more_margin in _corrections(content, self._deferred):
            extra, margin = extra + more_size, margin + more_margin
        self._margin += margin
        self.add_flat(source, position, content, extra, margin)

    def add_flat(self, source: str, position: int, content: Any, extra: int, margin: int = 0) -> None:
        """The same for a block that is known to have no cache marker and no media."""
        encoded = encode(content)
        is_text = isinstance(content, dict) and len(content) == 2 and type(content.get("text")) is str
        digest = hash((source, content["text"] if is_text else encoded))  # text is the same in either order of keys
        self.prefix, size = hash((self.prefix, digest)), len(encoded) + extra
        self._new.append(Block(source, position, digest, self.prefix, size, margin))
        self._size += size

    def outline(self) -> Outline:
        return Outline(self._kept + tuple(self._new), self._breakpoints, self._size, self._margin)


def _caller(call_id: str, callers: dict[str, str], unread: Iterator[Any]) -> str:
    """The source of a result. Its call may be in the `unread` messages, which are searched the latest first."""
    for message in unread:
        for block in map(as_dict, reversed(as_list(as_dict(message).get("content")))):
            if block.get("type") in _CALLS:
                callers.setdefault(str(block.get("id")), tool_source(block.get("name")))
        if call_id in callers:
            break
    return callers.get(call_id, OTHER)


def _unmarked(block: Any) -> tuple[Any, int]:
    """A copy without cache markers, which move from turn to turn, and the longest lifetime that they ask for."""
    if not isinstance(block, dict):
        return block, NO_CACHE
    plain = dict(block)
    ttl = marker_ttl(plain.pop("cache_control", None))
    if isinstance(plain.get("content"), list):
        inner = [_unmarked(part) for part in plain["content"]]
        plain["content"], ttl = [part for part, _ in inner], max([ttl, *(each for _, each in inner)])
    return plain, ttl


def _corrections(value: object, deferred: Mapping[str, int]) -> Iterator[tuple[int, int]]:
    """What to add to a size and a margin for each image, PDF and referenced tool, whose bytes say little."""
    if isinstance(value, list):
        for item in value:
            yield from _corrections(item, deferred)
    elif isinstance(value, dict):
        kind, source = value.get("type"), as_dict(value.get("source"))
        if kind == "image":
            yield _media(source, _IMAGE, 1)
        elif kind == "document" and source.get("type") in ("base64", "url", "file"):
            yield _media(source, _PDF_PAGE, _pages(_base64(source)))
        elif kind == "tool_reference":
            yield deferred.get(as_text(value.get("tool_name") or value.get("name")), 0), 0
        elif kind != "text":
            inner = [value.get("content"), source.get("content"), value.get("tool_references"), value.get("tool")]
            yield from _corrections([*inner, value.get("tool_changes")], deferred)


def _media(source: Json, each: tuple[int, int], count: int) -> tuple[int, int]:
    size = each[0] * count * LIKELY_BYTES
    return size - len(_base64(source)), each[1] * count - size // CAUTIOUS_BYTES


def _base64(source: Json) -> str:
    return as_text(source.get("data")) if source.get("type") == "base64" else ""


@cached(LRUCache(1024), key=hash, lock=_lock)
def _pages(base64: str) -> int:
    """Many calls ask about one document, so each is counted once."""
    return count_pages(base64)


# The tools and the system prompt

_OWN_PROMPTS = {"browser_toolset": 6600, "computer_toolset": 4500, "custom": 0}
"""Tokens of the description that the API writes for a built-in tool."""
_OTHER_TOOL, _OTHER_TOOLSET = 1000, 6600
_USES_WHEN_UNSTATED = 5
_TOKENS_A_USE = 15_000  # the median of recorded searches
_SETTINGS = ("tool_choice", "thinking", "output_config", "output_format", "mcp_servers")
"""The fields that the cache depends on, beside the model and the prompt itself."""
_HEAD_FIELDS = ("tools", "system", "cache_control", *_SETTINGS)


class Toolset(Struct, frozen=True):
    outline: Outline = NO_TRANSCRIPT
    """Of the definitions that are always in the prompt."""
    in_order: tuple[str, ...] = ()
    """Every tool's name, by its position in the request."""
    names: frozenset[str] = frozenset()
    undescribed: tuple[str, ...] = ()
    deferred: Mapping[str, int] = {}
    """The size of each definition that is loaded only where a message refers to it."""
    searches: int = 0
    """How many web searches one call may make."""
    found_tokens: int = 0
    """The input that its searches and fetches are likely to add, if it makes them all."""


NO_TOOLS = Toolset()


class Head(Struct, frozen=True, gc=False):
    """Everything in a prompt but its messages."""

    size: int = 0
    fingerprint: int = 0
    toolset: Toolset = NO_TOOLS
    outline: Outline = NO_TRANSCRIPT
    """The tools, then the system prompt."""
    settings: tuple[tuple[str, int], ...] = ()
    """The name and digest of each of `_SETTINGS` that is set."""
    automatic_ttl: int = NO_CACHE
    """Of a cache marker on the request itself, which stands for one on the last block."""
    halves: frozenset[int] = frozenset()
    """Digests of the start and of the end of a cached system prompt. One small edit leaves one of them as it was."""


_EMPTY_HEAD = Head()


def _fingerprint(value: object) -> int:
    return digests_of([value])[0]


@cached(LRUCache(256), key=lambda fingerprint, _: fingerprint, lock=_lock)
def _read_head(fingerprint: int, values: tuple[Any, ...]) -> Head:
    """`values` are those of `_HEAD_FIELDS`. Agents send the same on every turn, so each head is read once."""
    body = dict(zip(_HEAD_FIELDS, values, strict=True))
    toolset = _read_toolset(body["tools"]) if body["tools"] else NO_TOOLS
    system = as_blocks(body["system"])
    writer = _Writer(toolset.outline, len(toolset.outline.blocks), {})
    for position, block in enumerate(system):
        writer.add(SYSTEM, position, block)
    outline = writer.outline()
    settings = {name: encode(body[name]) for name in _SETTINGS if body[name]}
    size = outline.size + sum(map(len, settings.values()))  # a schema for the output is put in the prompt
    digests = tuple((name, hash(encoded)) for name, encoded in settings.items())
    halves = _halves(system) if outline.breakpoints else frozenset()
    return Head(size, fingerprint, toolset, outline, digests, marker_ttl(body["cache_control"]), halves)


def _halves(system: Sequence[Any]) -> frozenset[int]:
    text = "".join(as_text(field(block, "text")) for block in system)
    size = 1 << max(0, len(text).bit_length() - 2)  # from a quarter to a half, and the same after a small edit
    return frozenset((hash(text[:size]), hash(text[-size:])))


@cached(LRUCache(64), key=_fingerprint, lock=_lock)
def _read_toolset(given: object) -> Toolset:
    tools = [as_dict(tool) for tool in as_list(given)]
    names = tuple(as_text(tool.get("name")) for tool in tools)
    writer, deferred = _Writer(NO_TRANSCRIPT, 0, {}), {}
    undescribed, searches, found_tokens = [], 0, 0
    for position, (name, tool) in enumerate(zip(names, tools, strict=True)):
        kind = as_text(tool.get("type")).rstrip("0123456789_") or "custom"
        unseen = _OWN_PROMPTS.get(kind, _OTHER_TOOLSET if kind.endswith("toolset") else _OTHER_TOOL) * LIKELY_BYTES
        if tool.get("defer_loading"):
            deferred[name] = len(encode(tool)) + unseen
        else:
            writer.add(TOOL_DEFINITIONS, position, tool, unseen)
        if kind == "custom" and not as_text(tool.get("description")).strip():
            undescribed.append(name)
        if kind in ("web_search", "web_fetch"):
            uses = as_count(tool.get("max_uses")) or _USES_WHEN_UNSTATED
            searches += uses if kind == "web_search" else 0
            found_tokens += uses * (as_count(tool.get("max_content_tokens")) or _TOKENS_A_USE)
    outline = writer.outline()
    return Toolset(outline, names, frozenset(names), tuple(undescribed), deferred, searches, found_tokens)


# The estimate

_PER_RESULT = 100


class Prompt(Struct, frozen=True, gc=False):
    likely: int
    cautious: int
    ttl: int
    """The longest cache lifetime asked for."""
    head: Head
    transcript: Transcript
    length: int
    """How many messages the request has."""
    opening: int
    counted: int = 0
    """The tokens of the estimate that the API has counted, on the turn before."""
    is_partial: bool = False
    """Whether it continues a thread, whose earlier messages the request does not show."""


class Counted(Struct, frozen=True, gc=False):
    """A prompt, with what the API then counted."""

    prompt: Prompt
    tokens: int
    output: int

    def without_outline(self) -> Counted:
        """All that an estimate needs, in a size that does not grow with the history."""
        sizes = Transcript(size=self.prompt.transcript.size, margin=self.prompt.transcript.margin)
        return Counted(replace(self.prompt, transcript=sizes), self.tokens, self.output)


NO_PROMPT = Prompt(0, 0, NO_CACHE, _EMPTY_HEAD, NO_TRANSCRIPT, 0, 0)


def estimate(
    body: Json, request: Request, opening: int, last: Counted | None, results: int, earlier: Transcript = NO_TRANSCRIPT
) -> Prompt:
    """`last` is the turn whose reply this request answers, with `results` tool results.

    Where that has no outline, an `earlier` transcript of the conversation saves time.
    """
    messages = request.messages
    is_partial = request.thread is not None and request.thread.get("type") == "continue"
    if last is not None and not is_partial and last.prompt.opening != opening:
        last = None
    values = tuple(map(body.get, _HEAD_FIELDS))
    if last is not None and is_partial:
        head = last.prompt.head
    elif not any(values):
        head = _EMPTY_HEAD
    else:
        fingerprint, head = _fingerprint(values), _EMPTY_HEAD if last is None else last.prompt.head
        if head.fingerprint != fingerprint:
            head = _read_head(fingerprint, values)
    if last is not None and last.prompt.transcript.blocks:
        earlier = last.prompt.transcript
    transcript = read_transcript(messages, earlier, head.toolset.deferred)
    ttl = head.automatic_ttl
    for point in (*head.outline.breakpoints, *transcript.breakpoints):
        ttl = max(ttl, point.ttl)
    size = head.size + transcript.size
    likely, cautious = size // LIKELY_BYTES, size // CAUTIOUS_BYTES + transcript.margin + UNSEEN_TOKENS
    if last is None:
        return Prompt(likely, cautious, ttl, head, transcript, len(messages), opening, 0, is_partial)
    if is_partial:
        change, ttl = _Change(transcript.size, cautious_tokens(transcript.blocks)), max(ttl, last.prompt.ttl)
    else:
        change = _change(last, head, transcript)
    known = last.tokens + last.output
    grown_likely = max(0, known + change.size // LIKELY_BYTES + _PER_RESULT * results)
    grown_cautious = known + change.cautious + 2 * _PER_RESULT * max(1, results)
    if change.is_trimmed and cautious < grown_cautious:  # the last count says little about what is left
        return Prompt(likely, cautious, ttl, head, transcript, len(messages), opening)
    return Prompt(grown_likely, grown_cautious, ttl, head, transcript, len(messages), opening, last.tokens, is_partial)


def unread_prompt(body: Json, thread: Counted | None, opening: int) -> Prompt:
    """For one that we cannot read: by about its bytes as JSON. It calls no code of the user's, and does not recurse."""
    size, seen = 0, set()
    todo: list[Any] = [body]
    while todo:
        value = todo.pop()
        size += 4 + (len(value.encode(errors="replace")) if isinstance(value, str) else 0)
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            todo += [*value, *value.values()] if isinstance(value, dict) else value
    tokens = size // CAUTIOUS_BYTES + UNSEEN_TOKENS + (thread.tokens + thread.output if thread else 0)
    return replace(NO_PROMPT, likely=tokens, cautious=tokens, ttl=ONE_HOUR, opening=opening)


class _Change(Struct, frozen=True, gc=False):
    """How a prompt differs from the last one with its reply."""

    size: int
    cautious: int
    """Tokens added. None are taken off for what is gone."""
    is_trimmed: bool = False


def _change(last: Counted, head: Head, transcript: Transcript) -> _Change:
    before, (start, end) = last.prompt.transcript, transcript.last_reply
    echo_size, new_size = size_of(transcript.blocks[start:end]), size_of(transcript.blocks[end:])
    in_head = head.size - last.prompt.head.size
    in_history = transcript.size - echo_size - new_size - before.size
    in_reply = max(0, echo_size - MOST_BYTES * (last.output + _PER_RESULT))  # more than the model can have written
    added = max(0, in_head) + max(0, in_history) + in_reply + new_size
    media = 0
    if transcript.margin:
        media = max(sum(map(_margin, transcript.blocks[end:])), transcript.margin - before.margin)
    is_trimmed = in_head + in_history < -0.1 * (last.prompt.head.size + before.size)
    return _Change(in_head + in_history + in_reply + new_size, added // CAUTIOUS_BYTES + media, is_trimmed)
