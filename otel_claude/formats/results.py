"""What a `tool_result` block says, and whether its text reads like a failure.

The wordings are those of CrewAI, Agno, LlamaIndex, LangGraph, Strands, the MCP SDKs and the coding agents. The patterns
see only a result's first and last few hundred characters, so their time does not depend on its size.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import msgspec
from msgspec import Struct

from ..faults import report_fault
from .encoding import as_dict, as_text, encode, utf8_size

FailureTest = Callable[[str, str], bool | None]
"""The user's own: given a tool's name and its result's text, whether it failed, or `None` to leave that to us."""

_OPENING, _ENDING = 600, 200
_LARGEST_OBJECT = 1_000_000

_WRAPPER = re.compile(
    r"""\s*+(?: " | \[\{["']type["']:\ ?["']text["'],\ ?["']text["']:\ ?["']  # MCP content, as JSON or as its repr
              | \[TextContent\(type='text',\ text=["'] )?\s*+""",
    re.VERBOSE,
)
_REPORT = re.compile(
    r"""[Ee]rror(?:\ \d{3})?:(?!\ -?\d+\.\d+\s*+$)  # a number alone is a measurement
      | ERROR: | fatal:[ ]
      | \[Errno\ \d | Error\ code:\ \d | <(?:tool_use_)?error>
      | Error\ (?:while|when|during|from|occurred)\b
      | Error\ (?:executing|calling|invoking|running)\b
      | Error\ (?!(?:handl|logg|report|track|monitor|correct|messag|budget)ing)(?:[a-z]+ing|in)\b[^\n:]{0,200}:
      | (?:(?:An|Unexpected|An\ unexpected|Internal|Tool|Tool\ execution|HTTP|API)\ [Ee]rror)(?::|\ occurred|\ \d{3}\b)
      | (?:I\ e|E)ncountered\ (?:an\ )?error\b | MCP\ error\b | Failed\ to\ [a-z] | Command\ failed\b
      | Exit\ code:?\ [1-9] | Traceback\ \(most\ recent\ call\ last\)
      | (?!Error:)(?:[a-z_]++\.){0,6}(?:[A-Z]\w{0,60})?(?:Error|Exception)(?::\ |\(["'\d])
      | (?:(?:Input|Output)\ v|V|\d+\ v)alidation\ errors?(?::|\ for\b)
      | Unknown\ tool\b | You\ tried\ to\ use\ the\ tool\b | I\ tried\ reusing\ the\ same\ input\b
      | Tool\ (?:\S+\ )?(?:not\ found|(?:execution\ |call\ )?(?:failed|blocked)|has\ reached\ its)\b""",
    re.VERBOSE,
)
_LISTING = re.compile(
    r"""\n(?: \[?(?:\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d|(?:DEBUG|INFO|WARN|WARNING|ERROR|NOTICE)\b)  # a log
            | (?:(?i:url|link|source):\ *)?https?:// )  # search results
      | \ [-|]\ Stack\ Overflow | \ ·\ Issue\ \#""",
    re.VERBOSE,
)
_ERROR_FIRST = re.compile(
    r"""\{\s*+["']error["']\s*+:\s*+(?!null|None|["'][Nn]one["']|[Ff]alse|""|''|\{\s*+\}|\[\s*+\]|0\s*+[,}]|-?\d+\.)"""
)
_STATUS_FIRST = re.compile(r"""\{\s*+["']status["']\s*+:\s*+["']error["']""")
_VERDICT_IN_REPR = re.compile(r"\{[^{\[]*?'(?:(?:success|ok)': False|(?:isError|is_error)': True)")

_EXIT_KEY = r"(?:exit[ _-]?(?:code|status)|return[ _-]?code)"
_EXIT_FIELD = rf"""["']{_EXIT_KEY}["']:\ ?(-?\d{{1,10}})\b"""
_EXIT_FIELD_EARLY = re.compile(rf"\{{[^{{\[]*?{_EXIT_FIELD}")
_EXIT_FIELD_LATE = re.compile(rf"{_EXIT_FIELD}[^}}\]]*\}}\s*$")
_EXIT_ARGUMENT = re.compile(r"completedprocess\(.*?, returncode=(-?\d{1,10})")
_EXIT_TAG = re.compile(rf"<{_EXIT_KEY}>\s*+(-?\d{{1,10}})\s*+<")
_EXIT_LINE = re.compile(
    rf"""[\[(]? (?:(?:error:\ )?(?:the\ )?(?:command|process|program|script)\ (?:[a-z]+ed\ with\ )?
                   | .*'\ returned\ non-zero\ )?
         (?:{_EXIT_KEY} | exited\ (?:with\ )?(?:code|status) | (?<=with\ )(?:code|status))
         [:=]?\ ?(-?\d{{1,10}}) (?:\ \([^)]*\))? [.\])]*\s*""",
    re.VERBOSE,
)
_SUCCESSES = (0, 200)  # some services call their HTTP status a return code


class Status(Enum):
    OK = auto()
    RUNNING = auto()
    """More results will come for the call."""
    FLAGGED = auto()
    """It failed, and the block says so."""
    UNFLAGGED = auto()
    """It failed, as an exception or the user's test has shown."""
    INFERRED = auto()
    """It reads like a failure."""


class Result(Struct, frozen=True, gc=False):
    status: Status
    failed: bool
    digest: int
    size: int
    """Bytes of text."""
    text: str = ""
    attached: int = 0
    """A digest of the parts that are not text."""


def read_result(block: Any, tool: str = "", is_failure: FailureTest | None = None) -> Result:
    content = block.get("content")
    attached = quoted = 0
    if type(content) is str:
        text = content
    elif isinstance(content, list):
        parts = [as_dict(part) for part in content]
        text = "\n".join(filter(None, (as_text(part.get("text")) for part in parts)))
        if others := [{**part, "cache_control": None} for part in parts if part.get("type") != "text"]:
            attached = hash(encode(others))
            quoted = sum(len(encode(part)) for part in others if as_dict(part.get("source")).get("type") != "base64")
    else:
        text = "" if content is None else encode(content).decode()
    status = _status(block, text, tool, is_failure)
    failed = status is not Status.OK and status is not Status.RUNNING
    return Result(status, failed, hash((text, attached)), utf8_size(text) + quoted, text, attached)


def _status(block: Any, text: str, tool: str, is_failure: FailureTest | None) -> Status:
    stated = block.get("status")
    if block.get("is_error") or stated == "failed":
        return Status.FLAGGED
    if stated == "running":
        return Status.RUNNING
    try:
        if is_failure is not None and (verdict := is_failure(tool, text)) is not None:
            return Status.UNFLAGGED if verdict else Status.OK
    except Exception as error:
        report_fault("The function given as is_failure", error, "the usual test decides")
    return Status.INFERRED if _reports_failure(text) else Status.OK


def is_error_object(text: str) -> bool:
    """Whether it is an object whose first key is an `error` that is not empty."""
    return _ERROR_FIRST.match(text[:_OPENING].lstrip()) is not None


def _reports_failure(text: str) -> bool:
    """A report of an error opens with it. A result that only mentions one does not."""
    opening = text[:_OPENING]
    if not opening[:1].isalpha() and (wrapper := _WRAPPER.match(opening)):
        opening = opening[wrapper.end() :]
    if opening.startswith("{"):
        return _is_failed_object(text, opening)
    if opening.startswith("meta="):  # an MCP result that was passed to str()
        return "isError=True" in text[-_ENDING:] or "is_error=True" in text[-_ENDING:]
    edges = (text if len(text) < _OPENING + _ENDING else opening + text[-_ENDING:]).lower()
    may_have_status = "exit" in edges or "return" in edges or "code" in edges
    if may_have_status and (statuses := _exit_statuses(opening.lower(), text[-_ENDING:].lower())):
        return not any(status in _SUCCESSES for status in statuses)  # the command may have printed another's
    return _REPORT.match(opening) is not None and _LISTING.search(opening) is None


def _exit_statuses(head: str, tail: str) -> list[int]:
    """Those that a result states in a tag, as a `CompletedProcess`, or on one of its first or last lines."""
    if first := _EXIT_TAG.search(head) if head.startswith("<") else _EXIT_ARGUMENT.match(head):
        return [int(first[1])]
    lines = head.splitlines()[:4] + tail.rstrip().splitlines()[-4:]
    found = [_EXIT_LINE.fullmatch(line) or _EXIT_TAG.match(line) for line in lines]
    return [int(match[1]) for match in found if match]


class _Verdict(Struct, gc=False):
    success: Any = None
    ok: Any = None
    isError: Any = None
    metadata: Any = None
    returncode: Any = None
    return_code: Any = None
    returnCode: Any = None
    exitcode: Any = None
    exit_code: Any = None
    exitCode: Any = None
    exit_status: Any = None
    exitStatus: Any = None


_decode_verdict = msgspec.json.Decoder(_Verdict).decode


def _is_failed_object(text: str, opening: str) -> bool:
    if _ERROR_FIRST.match(opening) or _STATUS_FIRST.match(opening) or _VERDICT_IN_REPR.match(opening):
        return True
    try:
        success, ok, is_error, metadata, *statuses = msgspec.structs.astuple(_decode_verdict(text[:_LARGEST_OBJECT]))
        statuses.append(as_dict(metadata).get("exit_code"))
    except (msgspec.MsgspecError, ValueError, RecursionError):  # it is Python's repr, or has been cut
        success = ok = is_error = None
        field = _EXIT_FIELD_EARLY.match(opening.lower()) or _EXIT_FIELD_LATE.search(text[-_ENDING:].lower())
        statuses = [int(field[1])] if field else []
    if success is False or ok is False or is_error is True:
        return True
    return any(type(status) is int and status not in _SUCCESSES for status in statuses if status)
