"""Settings from outside the code: `OTEL_CLAUDE_*` variables and a TOML file.

Their names and types are read from the fields of `Settings`, `Limits` and `Budget`, and their values get the same
checks as arguments. So a new field needs no line here.
"""

from __future__ import annotations

import difflib
import io
import json
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from . import checks
from .checks import VARIABLE_PREFIX as PREFIX
from .faults import log
from .ledger.budgets import Budget
from .pricing.rates import PriceList
from .runs.limits import Limits
from .settings import Settings, checked

_LARGEST_FILE = 1 << 20
_TRUE, _FALSE = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")
_STANDARD_ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"

Parser = Callable[[str], Any]


class Entry(NamedTuple):
    value: Any
    place: str
    """Where it was written, in words for a message."""


Entries = dict[str, Entry]


class Layer:
    """What the variables say, or the file."""

    def __init__(self) -> None:
        self.settings: Entries = {}
        self.limits: Entries = {}
        self.budgets: dict[str, Entries] = {}
        self.prices: dict[str, Any] = {}


def completed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments win over variables, and those over the file.

    Limits are merged field by field, and budgets and prices name by name, so that no cap vanishes by accident.
    """
    variables, file = _read_variables(), Layer()
    if "config" in arguments:
        file = _read_file(arguments["config"])
    elif "config" in variables.settings:
        with _blaming(f"{PREFIX}CONFIG"):
            file = _read_file(variables.settings["config"].value)
    if os.environ.get(_STANDARD_ENDPOINT):
        file.settings.pop("otlp_endpoint", None)

    found: dict[str, Any] = {}
    places: dict[str, str] = {}
    for name, entry in (file.settings | variables.settings).items():
        if entry.value is None:
            continue
        with _blaming(entry.place):
            checked({name: entry.value})
        if name not in arguments:
            found[name], places[name] = entry
    if "meter_provider" in arguments:
        found.pop("prometheus_port", None)

    if fields := file.limits | variables.limits:
        limits = _built(_limits, _limit_parsers(), fields)
        places |= {f"limits.{name}": entry.place for name, entry in fields.items()}
        if "limits" in arguments:
            limits = arguments["limits"].over(limits)
            for name in arguments["limits"].written:
                places.pop(f"limits.{name}", None)
        found["limits"] = limits

    budgets = {budget.name: budget for budget in arguments.get("budgets", ())}
    for name in file.budgets | variables.budgets:
        fields = file.budgets.get(name, {}) | variables.budgets.get(name, {})
        budget = _budget(fields)
        if budget is None or name in budgets:
            continue
        if name in file.budgets or "budgets" not in arguments:  # the argument replaces the variables' budget
            budgets[name] = budget
            places |= {f"budgets.{name}.{field}": entry.place for field, entry in fields.items()}
    found["budgets"] = tuple(budgets.values())

    if file.prices and isinstance(prices := arguments.get("prices", {}), Mapping):
        found["prices"] = {**file.prices, **prices}
    return arguments | found | {"places": places}


def _built(make: Callable[..., Any], order: Iterable[str], fields: Entries) -> Any:
    """The fields are added one at a time, so that an error names the place of the one that caused it."""
    values: dict[str, Any] = {}
    for name in order:
        if name in fields:
            values[name] = fields[name].value
            with _blaming(fields[name].place):
                make(**values)
    return make(**values)


def _limits(preset: str = "default", **fields: Any) -> Limits:
    checks.choice("the preset", preset, "default", "chat")
    if preset == "chat":
        return Limits.chat(**fields)
    return Limits(**fields)


def _budget(fields: Entries) -> Budget | None:
    """`None` if its amounts are all `none`, which is how a variable turns a budget off."""
    amounts = [fields[unit] for unit in ("usd", "tokens") if unit in fields]
    others = {name: entry for name, entry in fields.items() if name not in ("usd", "tokens")}
    _built(partial(Budget, name="default", usd=0), _parsers(Budget), others)
    if not amounts:
        first = next(iter(fields.values())).place
        raise ValueError(f"{first}: a budget needs usd or tokens (as variables, {PREFIX}BUDGET_USD or _TOKENS)")
    if all(amount.value is None for amount in amounts):
        return None
    fields = {name: entry for name, entry in fields.items() if entry.value is not None or name in others}
    budget: Budget = _built(partial(Budget, name="default"), ["usd", "tokens", *_parsers(Budget)], fields)
    return budget


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from None


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Is {close[0]} meant?" if close else ""


# Variables


def _read_variables() -> Layer:
    """An empty variable is as good as unset."""
    layer = Layer()
    budget: Entries = {}
    known = {
        f"{PREFIX}{section}{name}".upper(): (entries, name, parse)
        for section, entries, parsers in (
            ("", layer.settings, _parsers(Settings)),
            ("limits_", layer.limits, _limit_parsers()),
            ("budget_", budget, _parsers(Budget)),
        )
        for name, parse in parsers.items()
    }
    for variable, text in os.environ.items():
        if variable.upper() in known and text:
            entries, name, parse = known[variable.upper()]
            with _blaming(variable):
                entries[name] = Entry(None if text == "none" else parse(text), variable)
        elif variable.upper().startswith(PREFIX) and variable.upper() not in known:
            log.warning("%r is not a setting, and is ignored.%s", variable, _suggestion(variable.upper(), known))
    if budget:
        layer.budgets[budget["name"].value if "name" in budget else "default"] = budget
    return layer


@cache
def _parsers(declared: type) -> dict[str, Parser]:
    """The fields that are plain data, each with the function that reads it from a variable's text."""
    parsers = {name: _parser(hint) for name, hint in get_type_hints(declared).items()}
    return {name: parse for name, parse in parsers.items() if parse is not None}


def _limit_parsers() -> dict[str, Parser]:
    return {"preset": str, **_parsers(Limits)}


def _parser(hint: Any) -> Parser | None:
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    for choice in choices:
        if get_origin(choice) in (tuple, Iterable) and (parse := _parser(get_args(choice)[0])):
            return partial(_list, parse)
    if bool in choices:
        return _boolean
    if int in choices or float in choices:
        return _number
    if str in choices or any(get_origin(choice) is Literal for choice in choices):
        return str
    return None


def _list(parse: Parser, text: str) -> tuple[Any, ...]:
    return tuple(parse(item.strip()) for item in text.split(",") if item.strip())


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError(f"it must be true or false, not {text!r:.40}")
    return text.lower() in _TRUE


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError(f"it must be a plain number, not {text!r:.40}") from None
    return int(number) if number.is_integer() else number


# The file


def _read_file(name: str | os.PathLike[str] | None) -> Layer:
    layer = Layer()
    if name is None:
        return layer
    path = Path(name).expanduser()
    document = _parsed(path)
    layer.limits = _entries(document.pop("limits", {}), _limit_parsers(), "limits.", path)

    budgets = document.pop("budgets", [])
    if not isinstance(budgets, list):
        raise ValueError(f"budgets in {path}: begin each budget with [[budgets]], and give it a name below that")
    for index, table in enumerate(budgets):
        fields = _entries(table, _parsers(Budget), f"budgets[{index}].", path)
        if "name" not in fields or not isinstance(fields["name"].value, str):
            raise ValueError(f'budgets[{index}] in {path}: a budget needs a name, as in name = "daily"')
        if layer.budgets.setdefault(fields["name"].value, fields) is not fields:
            raise ValueError(f"{fields['name'].place}: an earlier budget has the same name")

    layer.prices = document.pop("prices", {})
    with _blaming(f"prices in {path}"):
        _check_quoting(layer.prices)
        PriceList(layer.prices)

    layer.settings = _entries(document, _parsers(Settings).keys() - {"config"}, "", path)
    _resolve_paths(layer.settings, path.absolute().parent)
    return layer


def _check_quoting(prices: object) -> None:
    """TOML reads the bare name glm-4.6 as a table called glm-4, with the key 6."""
    if not isinstance(prices, dict):
        return
    for start, table in prices.items():
        if not isinstance(table, dict):
            continue
        for rest, value in table.items():
            if rest[:1].isdigit() or isinstance(value, dict):
                name = json.dumps(f"{start}.{rest}")
                raise ValueError(f"a model's name that has a dot needs quotes, as in {name}")


def _parsed(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read the settings in {path}: {error.strerror}") from None
    if len(content) > _LARGEST_FILE:
        raise ValueError(f"{path} is over 1 MiB, which is too large for a file of settings")
    try:
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read())
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 (at line {line}). Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None


def _entries(table: object, known: Iterable[str], section: str, path: Path) -> Entries:
    if not isinstance(table, dict):
        raise ValueError(f"{section.removesuffix('.')} in {path}: it must be a table, not a {type(table).__name__}")
    entries = {}
    for name, value in table.items():
        place = f"{section}{name if name.isidentifier() else ascii(name):.80} in {path}"
        if name not in known:
            raise ValueError(f"{place}: a file has no such setting.{_hint(name, known, section)}")
        entries[name] = Entry(None if value == "none" else value, place)
    return entries


def _hint(name: str, known: Iterable[str], section: str) -> str:
    if section and name in _parsers(Settings):
        return " Move it above the first [table]."
    if not section and name in _limit_parsers():
        return " Move it under [limits]."
    if not section:
        known = [*known, "limits", "budgets", "prices"]
    return _suggestion(name.lower(), known)


def _resolve_paths(settings: Entries, folder: Path) -> None:
    """From the file's folder, so that all who read the file mean the same ledger, wherever they were started."""
    for name, scheme in (("record", ""), ("store", "sqlite://")):
        value, place = settings.get(name, (None, ""))
        if isinstance(value, str) and value.startswith(scheme) and value != scheme:
            settings[name] = Entry(f"{scheme}{folder / os.path.expanduser(value.removeprefix(scheme))}", place)
