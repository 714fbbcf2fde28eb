"""Checks the model's input against a function's signature, in words that the model can act on."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pydantic

from .timing import MARK

KEY_PARAMETER = "idempotency_key"


class BadArguments(Exception):
    pass


class _Shape(NamedTuple):
    signature: inspect.Signature
    validate: Callable[..., dict[str, Any]] | None
    takes_whole: str | None
    """Its one parameter, if that is a model for the whole input."""


_LEFT_OUT = NotImplemented  # pydantic copies defaults, and this one copies to itself


def checked_arguments(function: Callable[..., Any], tool_input: object, key: Callable[[], str]) -> dict[str, Any]:
    """The keywords to call with, as a copy. Annotated parameters are validated, and converted, by pydantic."""
    if not isinstance(tool_input, dict):
        raise BadArguments("the input must be an object")
    signature, validate, whole = (_shape if function.__hash__ is not None else _shape.__wrapped__)(function)
    parameters = signature.parameters
    given: dict[str, Any] = copy.deepcopy(tool_input)
    if whole is not None and whole not in given:
        given = {whole: given}
    if fixed := _fixed(function) & given.keys():
        raise BadArguments(f"{min(fixed)} is not for you to set")
    if KEY_PARAMETER in parameters:
        given[KEY_PARAMETER] = key()
    # A null for a parameter that defaults to None is as good as leaving it out, whatever its annotation.
    given = {
        k: v for k, v in given.items() if v is not None or k not in parameters or parameters[k].default is not None
    }
    try:
        signature.bind(**given)
        checked = validate(**given) if validate else given
        return {
            name: value for name, value in checked.items() if value is not _LEFT_OUT and name not in _fixed(function)
        }
    except TypeError as error:
        names = [name for name in parameters if name != KEY_PARAMETER and name not in _fixed(function)]
        raise BadArguments(f"{error}. It takes: {', '.join(names) or 'nothing'}") from None
    except pydantic.ValidationError as error:
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        raise BadArguments("; ".join(problems)) from None


def _fixed(function: object) -> set[str]:
    """What a `partial` has bound, such as the tenant, which the model must not override."""
    inner = inspect.unwrap(function, stop=lambda f: isinstance(f, partial))  # type: ignore[arg-type]
    return set(inner.keywords) | _fixed(inner.func) if isinstance(inner, partial) else set()


def _is_decorated(function: Any) -> bool:
    """By something other than `@tool`, which may supply arguments of its own."""
    inner = getattr(function, "__wrapped__", None)
    return inner is not None and (hasattr(inner, MARK) or not hasattr(function, MARK) or _is_decorated(inner))


def _evaluated_signature(function: Callable[..., Any], unknown: dict[str, object]) -> inspect.Signature:
    """A name that exists only for a type checker stands for anything, so that the other parameters are checked."""
    try:
        return inspect.signature(function, eval_str=True, locals=unknown)
    except NameError as error:
        if error.name and error.name not in unknown:
            return _evaluated_signature(function, unknown | {error.name: Any})
    except (TypeError, AttributeError):  # such a name was subscripted, or was a module
        pass
    return inspect.signature(function)


@lru_cache(maxsize=512)
def _shape(function: Callable[..., Any]) -> _Shape:
    signature = _evaluated_signature(function, {})
    own = [p for p in signature.parameters.values() if p.name != KEY_PARAMETER and p.default is p.empty]
    is_model = len(own) == 1 and hasattr(own[0].annotation, "model_validate")
    whole = own[0].name if is_model else None
    if _is_decorated(function):
        named = (p for p in signature.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        optional = [p.replace(default=_LEFT_OUT) if p.default is p.empty else p for p in named]
        signature = signature.replace(parameters=optional + [p for p in own if p.kind is p.VAR_KEYWORD])
    hints = {name: p.annotation for name, p in signature.parameters.items() if p.annotation is not p.empty}

    def keywords(**validated: Any) -> dict[str, Any]:
        return validated

    keywords.__signature__ = signature.replace(return_annotation=signature.empty)  # type: ignore[attr-defined]
    keywords.__annotations__ = hints
    if hints and not any(isinstance(hint, str) for hint in hints.values()):
        # A type that pydantic has no check for must not keep the tool from running.
        with contextlib.suppress(Exception):
            return _Shape(signature, pydantic.validate_call(config={"arbitrary_types_allowed": True})(keywords), whole)
    return _Shape(signature, None, whole)
