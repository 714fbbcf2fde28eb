"""What is particular to Claude Code: settings files that win over its environment, and sub-agents."""

from __future__ import annotations

import json
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextvars import Context
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from ...context import origin
from ...context.scope import Scope, current_binding
from ...engine import pauses, tools
from ...faults import contained
from ...formats.encoding import Json, as_dict, as_list, as_text
from ...runs.state import ToolCall
from . import HOST, Gateway, is_capped
from .upstreams import (
    ANTHROPIC_API,
    CLOUDS,
    Env,
    Unroutable,
    addresses,
    clouds_of,
    is_true,
    upstreams_of,
    without_proxy,
)

SESSION_HEADER, AGENT_HEADER = "x-claude-code-session-id", "x-claude-code-agent-id"

IGNORE_SETTINGS = "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"
"""With this variable, Claude Code takes no address or key from its files."""

_AS_WHEN_DIRECT = {
    "ENABLE_TOOL_SEARCH": "true",
    "CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING": "1",
    "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
    "CLAUDE_CODE_PROPAGATE_TRACEPARENT": "1",
}
"""It turns these off behind any address but Anthropic's."""
_MANAGED_FOLDERS = {"darwin": "/Library/Application Support/ClaudeCode", "win32": r"C:\Program Files\ClaudeCode"}
INTERRUPTED = "interrupted"
_AGENT_TOOLS = ("Agent", "Task")
_MOST_SUB_AGENTS = 1000


class Settings(NamedTuple):
    source: str
    values: Json
    is_managed: bool = False

    @property
    def env(self) -> dict[str, str]:
        return {name: str(value) for name, value in as_dict(self.values.get("env")).items()}


class Launch(NamedTuple):
    """How to start a program so that it uses its gateway."""

    command: list[str]
    variables: dict[str, str]


def is_claude_code(command: Sequence[str]) -> bool:
    return Path(command[0]).stem.lower() in ("claude", "claude-code")


def route_claude_code(gateway: Gateway, command: Sequence[str], env: Env, folder: Path) -> Launch:
    """Give the gateway the upstreams that this command would have used. Raises `Unroutable`."""
    folder = folder.absolute()
    files = read_settings(command, env, folder)
    env = _effective(env, files)
    gateway.upstreams = upstreams_of(env)
    variables = addresses(gateway.upstreams, gateway.open())
    _check(gateway, env, files, variables, can_override=True)
    if any(_clashes(file, variables) for file in files) and is_capped():
        variables |= _for_nested(gateway, env)
    variables |= without_proxy(env, HOST) | _restored(gateway, env)
    if not any(_clashes(file, variables) for file in files):
        return Launch(list(command), variables)
    return Launch(_with_settings(gateway, command, folder, variables), variables)


def route_other(gateway: Gateway, command: Sequence[str], env: Env, files: Sequence[Settings]) -> Launch:
    """For a command that may start Claude Code, with arguments that we cannot add to. Raises `Unroutable`."""
    for_claude_code = _effective(env, files)
    gateway.upstreams = upstreams_of(env) | clouds_of(for_claude_code)
    variables = addresses(gateway.upstreams, gateway.open())
    _check(gateway, for_claude_code, files, variables, can_override=False)
    return Launch(list(command), variables | without_proxy(env, HOST) | _restored(gateway, for_claude_code))


def read_settings(command: Sequence[str], env: Env, folder: Path) -> list[Settings]:
    """In the order in which they are applied, so the last wins."""
    if is_true(env.get(IGNORE_SETTINGS)):
        return []
    home = Path(env.get("USERPROFILE" if os.name == "nt" else "HOME") or os.path.expanduser("~"))
    own = env.get("CLAUDE_CONFIG_DIR")
    repository = next((one for one in (folder, *folder.parents) if os.path.exists(one / ".git")), folder)
    by_source = {
        "user": [Path(own or home / ".claude", "settings.json")],
        "project": [folder / ".claude/settings.json"],
        "local": [one / ".claude/settings.local.json" for one in (folder, repository)],
    }
    sources = _option(command, "--setting-sources")[1]
    paths = [Path(own or home, ".claude.json")]
    for source, its_paths in by_source.items():
        if sources is None or source in map(str.strip, sources.split(",")):
            paths += its_paths
    files = [Settings(str(path), _read(path)) for path in paths]
    if given := _option(command, "--settings")[1]:
        files.append(Settings("--settings", _read_given(given, folder)[0]))
    managed = Path(_MANAGED_FOLDERS.get(sys.platform, "/etc/claude-code"))
    for path in (managed / "managed-settings.json", *sorted(managed.glob("managed-settings.d/*.json"))):
        files.append(Settings(str(path), _read(path), is_managed=True))
    return files


def _effective(env: Env, files: Sequence[Settings]) -> Env:
    merged = dict(env)
    for file in files:
        merged |= file.env
    return merged


def _check(gateway: Gateway, env: Env, files: Sequence[Settings], variables: Env, can_override: bool) -> None:
    if env.get("ANTHROPIC_UNIX_SOCKET") or is_true(env.get("CLAUDE_CODE_USE_GATEWAY")):
        raise Unroutable("with ANTHROPIC_UNIX_SOCKET or CLAUDE_CODE_USE_GATEWAY, Claude Code takes no other address")
    signs = any(upstream.signs for upstream in gateway.upstreams.values())
    for file in files:
        if signs and file.values.get("awsCredentialExport"):
            cure = "Make it the credential_process of an AWS profile"
            raise Unroutable(f"the gateway signs the requests, and cannot use awsCredentialExport. {cure}")
        if (names := _clashes(file, variables)) and (file.is_managed or not can_override):
            problem = f"{file.source} sets {names[0]}, which leads Claude Code round the gateway"
            if file.is_managed:
                raise Unroutable(f"{problem}. Only its administrator can change that")
            raise Unroutable(f"{problem}. Set it in the environment instead, or make claude the command itself")


def _clashes(file: Settings, variables: Env) -> list[str]:
    return [name for name, value in file.env.items() if variables.get(name, value) != value]


def _restored(gateway: Gateway, env: Env) -> dict[str, str]:
    if gateway.upstreams["anthropic"].given not in ("", ANTHROPIC_API) or any(
        api.is_switched_on(env) for api in CLOUDS
    ):
        return {}
    return {name: value for name, value in _AS_WHEN_DIRECT.items() if name not in env}


def _for_nested(gateway: Gateway, env: Env) -> dict[str, str]:
    """A Claude Code that the Bash tool starts gets no `--settings` of ours, and would read the files' address again."""
    users = shlex.quote(env.get("CLAUDE_ENV_FILE", ""))
    script = f"if [ -f {users} ]; then . {users}; fi\nexport {IGNORE_SETTINGS}=1\n"
    return {"CLAUDE_ENV_FILE": _write(gateway, script, ".sh")}


def _with_settings(gateway: Gateway, command: Sequence[str], folder: Path, variables: dict[str, str]) -> list[str]:
    """Only the last `--settings` counts, so ours includes the user's. It is a file, to keep the secret from `ps`."""
    place, given = _option(command, "--settings")
    values, path = _read_given(given, folder) if given else ({}, None)
    if path is not None and not values:
        raise Unroutable(f"--settings names {path}, which has no settings that can be read")
    values["env"] = as_dict(values.get("env")) | variables
    changed = list(command)
    beside = path and path.parent  # paths in a file of settings are relative to its folder
    changed[place] = ["--settings", _write(gateway, json.dumps(values), ".json", beside)]
    return changed


def _write(gateway: Gateway, text: str, suffix: str, folder: Path | None = None) -> str:
    try:
        handle, path = tempfile.mkstemp(suffix, ".otel-claude-", folder)
        gateway.files.append(Path(path))
        with open(handle, "wb") as file:
            file.write(os.fsencode(text))
    except OSError as error:
        raise Unroutable(f"the settings that override Claude Code's address cannot be written: {error}") from None
    return path


def _option(command: Sequence[str], name: str) -> tuple[slice, str | None]:
    """The place and value of its last use. If it has none, the place is an empty one at the start."""
    place, value = slice(1, 1), None
    for at, word in enumerate(command):
        if word == "--":
            break
        if word == name and at + 1 < len(command):
            place, value = slice(at, at + 2), command[at + 1]
        elif word.startswith(f"{name}="):
            place, value = slice(at, at + 1), word.partition("=")[2]
    return place, value


def _read_given(given: str, folder: Path) -> tuple[Json, Path | None]:
    if given.lstrip().startswith("{"):
        return _parsed(given), None
    return _read(folder / given), folder / given


def _read(path: Path) -> Json:
    try:
        return _parsed(path.read_text("utf-8-sig", "replace"))
    except OSError:
        return {}


def _parsed(text: str) -> Json:
    """Claude Code too ignores what it cannot read."""
    try:
        return as_dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}


class SubAgents:
    """Puts each sub-agent's requests inside the tool call that started it.

    A request names its agent and not that call, so the first is matched by the prompt, which both have.
    """

    def __init__(self) -> None:
        self._calls: LRUCache[str, tuple[ToolCall, Context]] = LRUCache(_MOST_SUB_AGENTS)
        self._prompts: LRUCache[str, str] = LRUCache(_MOST_SUB_AGENTS)
        """Of the calls whose agents have yet to show themselves."""
        self._agents: LRUCache[str, Context] = LRUCache(_MOST_SUB_AGENTS)

    @contained
    def context_for(self, main: Context, headers: Mapping[str, str], body: bytes) -> Context | None:
        """`None` for the main agent."""
        for call in main.copy().run(open_calls):  # now, as a call in the background is answered at once
            if call.name in _AGENT_TOOLS and call.id not in self._calls:
                inside = self.around(call, main)
                inside.run(enter_call, call, call.round.asked_at)
                self._calls[call.id], self._prompts[call.id] = (
                    (call, inside),
                    as_text(as_dict(call.input).get("prompt")),
                )
        if (agent := headers.get(AGENT_HEADER)) is None:
            return None
        if agent not in self._agents:
            self._agents[agent] = self._match(body) or main
        return self._agents[agent]

    def around(self, call: ToolCall, main: Context) -> Context:
        """A copy of the context of the agent that has asked for this call."""
        outer = call.round.loop.inside
        if outer is None or outer.id not in self._calls:
            return main.copy()
        return self._calls[outer.id][1].copy()

    @contained
    def interrupt(self) -> None:
        """The program has gone, so the calls that we are timing will get no result."""
        for call, _ in self._calls.values():
            if call.ended_at is None and not call.counted:
                tools.finish(call, time.time_ns(), INTERRUPTED)

    def _match(self, body: bytes) -> Context | None:
        text = _texts(as_list(json.loads(body).get("messages")))
        matches = {call_id: len(prompt) for call_id, prompt in self._prompts.items() if prompt in text}
        if not matches:
            return None
        # The longest, and of equals the latest, since an earlier call may have been denied.
        del self._prompts[call_id := max(reversed(matches), key=matches.__getitem__)]
        return self._calls[call_id][1]


def open_calls() -> list[ToolCall]:
    """Those of the current run that have yet to be answered."""
    run = origin().run
    return [] if run is None else pauses.open_calls(run)


def enter_call(call: ToolCall, at: int) -> Scope:
    """Time the call from then, and make it and its run the current ones."""
    if call.started_at is None:
        tools.begin(call, None, at)
    here = current_binding()
    scope = Scope(call.round.loop.run, call.observed.span, here.scope if here else None, call)
    scope.enter()
    return scope


def _texts(messages: list[Json]) -> str:
    """The words of the user's messages."""
    texts = []
    for content in (message.get("content") for message in messages if message.get("role") == "user"):
        texts += [content] if isinstance(content, str) else [as_text(block.get("text")) for block in as_list(content)]
    return "\n".join(texts)
