"""One record file, line by line: what is a run, what is damage to skip, and what is a reason to give up."""

from __future__ import annotations

import io
import itertools
import json
from collections.abc import Iterator
from functools import partial
from typing import IO

import msgspec
from msgspec import Struct

from .record import FORMAT, RunEntry

LONGEST_LINE = 16_000_000
"""Characters. The writer's longest lines are under a million."""
MOST_NAMED_LINES = 20
_PADDING = "\ufeff\0\x1a \t\n"  # from joining files, or from a crash
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class RecordError(Exception):
    pass


class Link(Struct, gc=False):
    """How a line belongs with others."""

    id: str
    part: int = 1
    parent: str | None = None


class Damage(Struct):
    file: str
    lines: int = 0
    first: list[tuple[int, str]] = []
    """Line numbers, each with what is wrong."""


class _Versioned(Struct):
    v: int


_decode_run = msgspec.json.Decoder(RunEntry, strict=False).decode  # a data frame that saves it writes 1 as 1.0
_decode_link = msgspec.json.Decoder(Link, strict=False).decode


class RecordFile:
    """Read twice: `links` first, then `entries`, which leaves out any lines that were appended in between."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        """`file` must be seekable."""
        self.damage = Damage(name)
        start = file.read(4)  # all zeros after a crash
        self._text = io.TextIOWrapper(
            file, json.detect_encoding(start if any(start) else b""), errors="surrogateescape"
        )
        self._line_count: int | None = None

    def links(self) -> Iterator[Link]:
        """Of the lines that continue a run or have a parent."""
        self._refuse_other_files()
        for _, line in self._lines():
            if '"par' in line:  # "part" or "parent": far quicker than decoding every line
                try:
                    link = _decode_link(line.strip(_PADDING))
                except _UNREADABLE:
                    continue
                if link.part > 1 or link.parent is not None:
                    yield link

    def entries(self) -> Iterator[RunEntry]:
        for number, line in self._lines():
            entry = self._read(number, line)
            if isinstance(entry, RunEntry):
                yield entry
            elif entry is not None:
                self.damage.lines += 1
                if len(self.damage.first) < MOST_NAMED_LINES:
                    self.damage.first.append((number, entry))

    def _refuse_other_files(self) -> None:
        problems = []
        for number, line in self._lines():
            entry = self._read(number, line)
            if isinstance(entry, RunEntry):
                return
            if entry is not None and not (line.startswith('{"v":') and entry == "it is cut short"):
                problems.append(f"line {number}: {entry}")
            if len(problems) == MOST_NAMED_LINES:
                break
        if problems:
            expected = "It should have one JSON object on each line, as instrument(record=...) writes it"
            raise RecordError(f"{self.damage.file} is not a run record ({problems[0]}). {expected}.")

    def _read(self, number: int, line: str) -> RunEntry | str | None:
        """The entry, or what is wrong, or `None` for a blank line."""
        line = line.strip(_PADDING)
        try:
            return _decode_run(line) if line else None
        except msgspec.ValidationError as error:
            self._refuse_newer_format(number, line)
            return str(error)[:200]
        except _UNREADABLE as error:
            if line.startswith('{"') and not _is_closed(line):
                return "it is cut short"
            return "it is not UTF-8" if isinstance(error, UnicodeError) else "it is not JSON"

    def _refuse_newer_format(self, number: int, line: str) -> None:
        try:
            version = msgspec.json.decode(line, type=_Versioned, strict=False).v
        except _UNREADABLE:
            return
        if version > FORMAT:
            found = f"{self.damage.file}, line {number}, has record format {version}"
            raise RecordError(f"{found}, and this release reads up to format {FORMAT}: upgrade otel-claude.")

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._text.seek(0)
        lines = itertools.islice(iter(partial(self._text.readline, LONGEST_LINE + 1), ""), self._line_count)
        number = 0
        try:
            for number, line in enumerate(lines, 1):
                if len(line) > LONGEST_LINE:
                    too_long = f"line {number} is longer than {LONGEST_LINE:,} characters"
                    raise RecordError(f"{self.damage.file} is not a run record: {too_long}.")
                yield number, line
        except UnicodeError:
            raise RecordError(f"{self.damage.file} is not text in {self._text.encoding}: save it as UTF-8.") from None
        self._line_count = number


def _is_closed(line: str) -> bool:
    return line.endswith("}") and line.count("{") <= line.count("}")
