"""Puts wrappers on other libraries' functions with wrapt, beside anyone else's, and takes them off."""

from __future__ import annotations

import copy
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, NamedTuple, Self

import wrapt

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Unfit(Exception):
    """A library is not as its hook expects. The text says what is missing."""


class Hook(NamedTuple):
    module: str
    path: str
    wrapper: Callable[[Function, Any, Args, Kwargs], Any]
    """As wrapt calls it: with the original, its instance, and the arguments. It is never called while we are off."""
    parameters: tuple[str, ...] = ()
    """Those that come first, after `self`, where the wrapper takes them by position."""
    keywords: tuple[str, ...] = ()
    """Those that it reads from the keyword arguments."""

    def locate(self) -> tuple[Any, str]:
        """The owner and the attribute. Raises `Unfit`."""
        *outer, name = self.path.split(".")
        try:
            owner: Any = import_module(self.module)
            for part in outer:
                owner = getattr(owner, part)
            function = inspect.unwrap(getattr(owner, name))
        except (ImportError, AttributeError):
            raise Unfit(f"it lacks {self.module}.{self.path}") from None
        if (self.parameters or self.keywords) and not self._fits(function):
            raise Unfit(f"{self.module}.{self.path} takes other arguments")
        return owner, name

    def _fits(self, function: Function) -> bool:
        parameters = inspect.signature(function).parameters
        written_in = getattr(function, "__globals__", {}).get("__name__", "")
        is_foreign = written_in.partition(".")[0] != self.module.partition(".")[0]
        if is_foreign and any(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters.values()):
            return True  # another's wrapper, whose signature says nothing of the function beneath it
        names = tuple(name for name in parameters if name != "self")
        return names[: len(self.parameters)] == self.parameters and set(self.keywords) <= set(names)


class _BoundWrapper(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """It is copied and pickled as a method is: by its instance and its name."""

    def __reduce_ex__(self: Any, protocol: object) -> tuple[Any, ...]:
        parent = self._self_parent
        if self._self_instance is None:
            return pkgutil.resolve_name, (parent._self_path,)
        return getattr, (self._self_instance, parent._self_path.rpartition(".")[2])

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        if self._self_instance is None:
            return self
        return self._self_parent.__get__(copy.deepcopy(self._self_instance, memo), self._self_owner)


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Ours. wrapt passes each call straight on while `_self_switch` is empty."""

    __bound_function_wrapper__ = _BoundWrapper

    def __init__(self, function: Any, hook: Hook, is_inherited: bool) -> None:
        switch: Any = []
        super().__init__(function, hook.wrapper, switch)
        self._self_switch = switch
        self._self_path = f"{hook.module}:{hook.path}"
        self._self_is_inherited = is_inherited

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._self_path,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


_applied: dict[tuple[Any, str], _Wrapper] = {}
"""The one wrapper of ours that is on, for each attribute."""


def apply(*groups: Iterable[Hook]) -> None:
    """Each group goes on whole or not at all, and takes no other down. Raises the first `Unfit`."""
    problems = []
    for group in groups:
        try:
            located = [(hook, *hook.locate()) for hook in group]
        except Unfit as problem:
            problems.append(problem)
            continue
        for hook, owner, name in located:
            _put_on(hook, owner, name)
    if problems:
        raise problems[0]


def remove_all() -> None:
    """One that another library has wrapped by hand cannot be taken out, and is only switched off."""
    while _applied:
        (owner, name), ours = _applied.popitem()
        ours._self_switch.clear()
        holder, attribute, found = _beneath_others(owner, name)
        if found is ours and holder is owner and ours._self_is_inherited:
            delattr(owner, name)
        elif found is ours:
            setattr(holder, attribute, ours.__wrapped__)


def _put_on(hook: Hook, owner: Any, name: str) -> None:
    ours = _find_ours(vars(owner).get(name))
    if ours is None:
        holder, attribute, function = _beneath_others(owner, name)
        ours = _Wrapper(function, hook, name not in vars(owner))
        setattr(holder, attribute, ours)
    ours._self_switch[:] = [True]
    earlier = _applied.get((owner, name), ours)
    if earlier is not ours:  # it may still be there, under a wrapper that does not say what it wraps
        earlier._self_switch.clear()
    _applied[owner, name] = ours


def _beneath_others(owner: Any, name: str) -> tuple[Any, str, Any]:
    """Our place, and what is in it. Other users of wrapt take off whichever wrapper is on top, so we go underneath."""
    found = inspect.getattr_static(owner, name, None)
    if name in vars(owner):
        while isinstance(found, wrapt.FunctionWrapper) and type(found) is not _Wrapper:
            owner, name, found = found, "__wrapped__", found.__wrapped__
    return owner, name, found


def _find_ours(function: Any) -> _Wrapper | None:
    while function is not None:
        if type(function) is _BoundWrapper:
            function = function._self_parent
        if type(function) is _Wrapper:
            return function
        function = getattr(function, "__wrapped__", None)
    return None
