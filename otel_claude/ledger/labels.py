"""Labels say whose a call is: its tenant, session and agent, and names of the user's own. They are always text."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from json.encoder import encode_basestring_ascii
from uuid import UUID

Key = str | int | UUID | None
Keys = dict[str, Key]
"""A call's labels, with the values as the user gave them."""

MOST_LABELS = 16
LONGEST_VALUE = 200
BUILT_IN = ("tenant", "session", "agent")
OF_HISTORY = ("model", "service_tier", "fee", "day")
"""What history adds to a call's labels."""
PROVIDER = "@provider"
"""Who bills a call. `spend` calls it `provider`, but a label of that name, which users may have, comes first."""
COLUMNS = (
    *("usd", "estimated_usd", "calls", "uncached_input_tokens", "cache_read_input_tokens"),
    *("cache_creation_5m_input_tokens", "cache_creation_1h_input_tokens", "output_tokens", "web_search_requests"),
)
"""What a row of history calls each of its `Sums`. They stand beside its labels, so no label can have their names."""

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")
_CUT = re.compile(rf".{{{LONGEST_VALUE}}}#[0-9a-f]{{64}}", re.DOTALL)
_RESERVED = frozenset((*OF_HISTORY, *COLUMNS))
_INSTEAD = {"tenant": "tenant=", "session": "session=", "agent": "the run's name"}


def checked_key(name: str, key: object) -> Key:
    if isinstance(key, bool) or not isinstance(key, Key):
        raise TypeError(f"{name} must be text, a whole number or a UUID, not a {type(key).__name__}")
    return key


def checked_name(where: str, name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        rule = "up to 64 letters, digits, dots, hyphens and underscores, starting with a letter"
        raise ValueError(f"{where}: a label's name must be {rule}, not {name!r:.80}")
    if name in _RESERVED:
        raise ValueError(f"{where}: {name!r} cannot be a label, since spend() has a column of that name")
    return str.__str__(name)


def checked_labels(labels: object) -> Keys:
    """Those of `run(labels=)`."""
    if not isinstance(labels, Mapping):
        raise TypeError(f"labels must be a dict, such as {{'user': 'u7'}}, not a {type(labels).__name__}")
    if len(labels) > MOST_LABELS:
        raise ValueError(f"a run can have {MOST_LABELS} labels, not {len(labels)}")
    checked = {}
    for name, value in labels.items():
        if (name := checked_name("labels", name)) in BUILT_IN:
            raise ValueError(f"labels: {name!r} is built in. Give it as {_INSTEAD[name]}")
        checked[name] = checked_key(f"the label {name!r}", value)
        if len(key_text(value) or "") > LONGEST_VALUE:
            raise ValueError(f"the label {name!r} is longer than {LONGEST_VALUE} characters")
    return checked


def key_text(key: Key) -> str | None:
    return None if key is None else str.__str__(key) if isinstance(key, str) else str(key)


class _Listed(str):
    """A key that `bounded` has cut already."""


def as_listed(key: Key) -> Key:
    """An operator may name a long key as our listings show it. A call may not, or it could pass for another's."""
    return _Listed(key) if isinstance(key, str) and _CUT.fullmatch(key) else key


def bounded(key: Key) -> str | None:
    """Different for any two keys, since a cut one is longer than any whole one."""
    text = key_text(key)
    if text is None or len(text) <= LONGEST_VALUE or isinstance(key, _Listed):
        return text
    return f"{text[:LONGEST_VALUE]}#{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()}"


def as_json(key: Key) -> str:
    text = key if type(key) is str and len(key) <= LONGEST_VALUE else bounded(key)
    return "null" if text is None else encode_basestring_ascii(text)
