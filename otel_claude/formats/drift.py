"""Takes out of a result what differs each time though nothing has changed: times, durations, process IDs, random IDs.

Other numbers stay, since they may be progress. Every repeat in the patterns is bounded or possessive, so the time
is linear.
"""

from __future__ import annotations

import re
from itertools import groupby

LONGEST = 256_000
"""Characters. A longer result is compared as it is: it cannot come back many times in one prompt."""
_DAY = 86_400

_REMINDERS = re.compile(r"\n\n<system-reminder>.{0,2000}?</system-reminder>", re.DOTALL)
"""Claude Code adds them to results, with a count of the tokens that are left."""
_CLOCKS = re.compile(
    r"""(?<![\w.])(?=\d)(?:
        (?:\d{4}[-/]\d\d[-/]\d\d[T\ ])?\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?
      | \d{4}-\d\d-\d\d[T\ ]\d\d:\d\d | \d{8}[T_-]\d{6} | \d\d?:\d\d(?=\ ?[AaPp][Mm]\b)
      | (?:\d{1,6}[dhm]\ ?){0,3}\d{1,12}+(?:\.\d{1,20}+)?\ ?
        (?:[nuµμm]?s|(?:nano|micro|milli)?seconds?|m?secs?|minutes?|mins?|hours?)\b
      | \d{1,6}h\ ?\d\d?m\b )
      (?!\ ?(?:remaining|left\b|to\ go|of\ \d|/\ ?\d))  # which would make it progress""",
    re.VERBOSE,
)
_LABELLED = re.compile(
    r"""(?:(?<![a-z])(?:p?pid|process[ _-]?id|ts|time|timestamp|uptime|elapsed|duration|latency|took(?![ ]))
         | _(?:ms|seconds|secs) | (?-i:[a-z](?:Ms|Time)) | (?:_at|(?-i:[a-z]At))(?=\W{1,4}\d{10}))
        \\?["']?\ ?[:=]?\ {0,8}\d[\d.]{0,30}+
      | (?<![a-z])(?:request|req|trace|span|correlation)[ _-]?id\\?["']?\ ?[:=]\ ?\\?["']?[\w-]{1,80}+
      | datetime\(\d[\d,\ ]{10,40}+
      | _\d{8}[T_-]\d{6}(?!\d)  # a time inside a file's name
      | \[(?<=[a-z]\[)\d{2,7}\]:  # a process in syslog""",
    re.VERBOSE | re.IGNORECASE,
)
_LONG_WORDS = re.compile(
    r"""(?<![A-Za-z0-9])(?: [0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}
                          | \d{10}\.\d{1,9}+ | [A-Za-z0-9]{8,64}+ )(?![A-Za-z0-9])""",
    re.VERBOSE,
)
_WORD = re.compile(r"\b(?![ug]uids?\b|ids\b)[^\W\d]{3}", re.IGNORECASE)
_HEX = re.compile(r"(?:0x)?(?!0000)[0-9a-f]+|(?!0000)[0-9A-F]+")
_KINDS = str.maketrans("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", "a" * 26 + "A" * 26 + "0" * 10)


def without_drift(text: str, now: float) -> str:
    """`now` is Unix time, which tells a bare timestamp from a count of bytes."""
    if len(text) > LONGEST:
        return text
    timeless = _LABELLED.sub("", _CLOCKS.sub("", _REMINDERS.sub("", text)))
    rest = _LONG_WORDS.sub(lambda word: "" if _drifts(word[0], now) else word[0], timeless)
    if len(timeless) > 4 * len(rest) + 64 or not _WORD.search(rest):  # then the IDs are what was asked for
        return timeless
    return rest


def _drifts(word: str, now: float) -> bool:
    if word.isalpha():
        return False
    if word.isdigit() or "." in word:
        return len(word) >= 10 and abs(int(word[:10]) - now) < _DAY
    if "-" in word or _HEX.fullmatch(word):
        return True
    runs = [kind for kind, _ in groupby(word.translate(_KINDS))]  # of digits, capitals and small letters
    return len(word) >= 16 and (runs.count("0") >= 3 or len(runs) > 0.4 * len(word))
