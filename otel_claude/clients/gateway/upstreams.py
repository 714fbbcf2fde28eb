"""The variables that point a program at an API, where each pointed before, and how to get there."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ...checks import is_url

Env = Mapping[str, str]

BASE_URL = "ANTHROPIC_BASE_URL"
ANTHROPIC_API = "https://api.anthropic.com"

_CA_FILES = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
_VERTEX_REGION = re.compile(r"/locations/([a-z0-9-]+)/")
_SIGNED_REGION = re.compile(r"Credential=[^/]+/\d+/([a-z0-9-]+)/")


class Unroutable(Exception):
    """The program's requests cannot be led through the gateway. The text says why."""


class Api(NamedTuple):
    name: str
    variable: str
    address: str
    """Where the variable is not set."""
    aws_service: str = ""
    """For an API whose requests are signed, unless `key` is set."""
    key: str = ""

    def is_switched_on(self, env: Env) -> bool:
        return is_true(env.get(f"CLAUDE_CODE_USE_{self.name.upper()}"))


CLOUDS = (
    Api(
        "bedrock",
        "ANTHROPIC_BEDROCK_BASE_URL",
        "https://bedrock-runtime.{region}.amazonaws.com",
        "bedrock",
        "AWS_BEARER_TOKEN_BEDROCK",
    ),
    Api(
        "mantle",
        "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
        "https://bedrock-mantle.{region}.api.aws/anthropic",
        "bedrock-mantle",
        "AWS_BEARER_TOKEN_BEDROCK",
    ),
    Api(
        "anthropic_aws",
        "ANTHROPIC_AWS_BASE_URL",
        "https://aws-external-anthropic.{region}.api.aws",
        "aws-external-anthropic",
        "ANTHROPIC_AWS_API_KEY",
    ),
    Api("vertex", "ANTHROPIC_VERTEX_BASE_URL", "https://{region}-aiplatform.googleapis.com/v1"),
    Api("foundry", "ANTHROPIC_FOUNDRY_BASE_URL", "https://{resource}.services.ai.azure.com/anthropic"),
    Api("anthropic_google_cloud", "ANTHROPIC_GOOGLE_CLOUD_BASE_URL", ""),
)


class Upstream:
    def __init__(self, api: Api, env: Env) -> None:
        """Raises `Unroutable`."""
        self.api, self._env = api, env
        self.given = env.get(api.variable, "").strip().rstrip("/").removesuffix("/v1/messages")
        if api.name == "bedrock" and not self.given:
            self.given = env.get("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "").rstrip("/")
        if not is_url(self.given or api.address):
            raise Unroutable(f"{api.variable} must be an http:// or https:// URL")
        if api.name == "foundry" and not (self.given or env.get("ANTHROPIC_FOUNDRY_RESOURCE")):
            raise Unroutable(f"Foundry needs ANTHROPIC_FOUNDRY_RESOURCE or {api.variable}")
        self.skip_variable = f"CLAUDE_CODE_SKIP_{api.name.upper()}_AUTH"
        is_unsigned = not api.aws_service or env.get(api.key) or is_true(env.get(self.skip_variable))
        self.signs = api.is_switched_on(env) and not is_unsigned
        """In Claude Code's place. A signature covers the host and the body, so it has to be made here."""
        if self.signs and find_spec("botocore") is None:
            raise Unroutable("requests to AWS are signed with botocore, which is missing: install otel-claude[bedrock]")
        self._aws: Any = None
        self._proxies: dict[tuple[str, str], str | None] = {}
        if (proxy := self.proxy(*urlsplit(self.given or api.address)[:2])) and not is_url(proxy):
            raise Unroutable("the gateway can use only an http:// or https:// proxy")

    def url(self, path: str, headers: Mapping[str, str]) -> str:
        """`path` begins with a slash, and has the query."""
        address = self.given or self.api.address
        if path.startswith("/messages") and not address.endswith("/v1"):  # DSPy and the AI SDK expect it in the address
            path = f"/v1{path}"
        if self.given or "{" not in address:
            return address + path
        if self.api.name == "foundry":
            return address.format(resource=self._env["ANTHROPIC_FOUNDRY_RESOURCE"]) + path
        if self.api.name == "vertex":
            return _vertex_address(address, path) + path
        if path.startswith("/inference-profiles"):
            address = address.replace("bedrock-runtime", "bedrock")
        region = self._aws_region(headers)
        if region.startswith("cn-"):
            address = address.replace(".com", ".com.cn")
        return address.format(region=region) + path

    def must_sign(self, headers: Mapping[str, str]) -> bool:
        """A client's own signature is for the gateway's host."""
        return self.signs or (bool(self.api.aws_service) and headers.get("authorization", "").startswith("AWS4"))

    def signed(self, method: str, url: str, headers: dict[str, str], body: bytes) -> dict[str, str]:
        """The headers with a signature of ours. It may block, to fetch credentials."""
        from botocore.auth import SigV4Auth  # type: ignore[import-untyped]
        from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]

        region = self._aws_region(headers)
        theirs = ("authorization", "x-api-key", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")
        request = AWSRequest(method, url, {name: headers[name] for name in headers if name not in theirs}, body)
        credentials = self._aws_session().get_credentials()
        SigV4Auth(credentials and credentials.get_frozen_credentials(), self.api.aws_service, region).add_auth(request)
        return dict(request.headers)

    def proxy(self, scheme: str, host: str) -> str | None:
        """By the variables as they were before the gateway's own host was added."""
        if (scheme, host) not in self._proxies:
            proxy = _either_case(self._env, f"{scheme}_proxy") or _either_case(self._env, "all_proxy")
            if proxy and "://" not in proxy:
                proxy = f"http://{proxy}"
            self._proxies[scheme, host] = proxy if proxy and not _is_listed(host, self._env) else None
        return self._proxies[scheme, host]

    def tls(self) -> ssl.SSLContext:
        client = (self._env.get(f"CLAUDE_CODE_CLIENT_{part}") for part in ("CERT", "KEY", "KEY_PASSPHRASE"))
        return _tls(tuple(map(self._env.get, _CA_FILES)), *client)

    def _aws_region(self, headers: Mapping[str, str]) -> str:
        """A client that signs for itself has shown which it means."""
        if signed := _SIGNED_REGION.search(headers.get("authorization", "")):
            return signed[1]
        region = self._env.get("AWS_REGION") or self._env.get("AWS_DEFAULT_REGION")
        if not region and find_spec("botocore") is not None:
            region = self._aws_session().get_config_variable("region")
        return region or "us-east-1"

    def _aws_session(self) -> Any:
        """botocore reads this process's variables, and the program's may be others."""
        if self._aws is None:
            from botocore.session import Session  # type: ignore[import-untyped]

            env, session = self._env, Session()
            for setting, variable in (
                ("profile", "AWS_PROFILE"),
                ("config_file", "AWS_CONFIG_FILE"),
                ("credentials_file", "AWS_SHARED_CREDENTIALS_FILE"),
            ):
                if env.get(variable):
                    session.set_config_variable(setting, env[variable])
            if env.get("AWS_ACCESS_KEY_ID") and not env.get("AWS_PROFILE"):  # in the order of Claude Code's library
                keys = (env.get(f"AWS_{part}") for part in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"))
                session.set_credentials(*keys)
            self._aws = session
        return self._aws


def upstreams_of(env: Env) -> dict[str, Upstream]:
    """Raises `Unroutable`."""
    main = Upstream(Api("anthropic", BASE_URL, ANTHROPIC_API), env)
    found = [main, Upstream(Api("litellm", "ANTHROPIC_API_BASE", main.given or ANTHROPIC_API), env)]
    if env.get("ANTHROPIC_API_URL"):  # LangChain prefers it to the others
        found.append(Upstream(Api("langchain", "ANTHROPIC_API_URL", ""), env))
    return {upstream.api.name: upstream for upstream in found} | clouds_of(env)


def clouds_of(env: Env) -> dict[str, Upstream]:
    return {api.name: Upstream(api, env) for api in CLOUDS if env.get(api.variable) or api.is_switched_on(env)}


def addresses(upstreams: Mapping[str, Upstream], gateway_url: str) -> dict[str, str]:
    """The variables that lead a program to the gateway."""
    variables = {}
    for name, upstream in upstreams.items():
        variables[upstream.api.variable] = f"{gateway_url}/{name}"
        if upstream.signs:
            variables[upstream.skip_variable] = "1"
        if name == "foundry":
            variables["ANTHROPIC_FOUNDRY_RESOURCE"] = ""  # a client takes it or an address, and not both
    return variables


def without_proxy(env: Env, host: str) -> dict[str, str]:
    """Or a client would send its key to the proxy, in clear text."""
    variables = {}
    for name in ("NO_PROXY", "no_proxy"):
        listed = env.get(name) or _either_case(env, "no_proxy")
        if listed != "*" and host not in re.split(r"[,\s]+", listed):
            listed = f"{listed},{host}".lstrip(",")
        variables[name] = listed
    return variables


def is_true(value: str | None) -> bool:
    return (value or "").strip().lower() in ("1", "true", "yes", "on")


def _either_case(env: Env, name: str) -> str:
    return env.get(name) or env.get(name.upper()) or ""


def _is_listed(host: str, env: Env) -> bool:
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    return bool(proxy_bypass_environment(host, {"no": _either_case(env, "no_proxy")}))


def _vertex_address(regional: str, path: str) -> str:
    """Claude Code may use another region for each model."""
    found = _VERTEX_REGION.search(path)
    if found is None or found[1] == "global":
        return "https://aiplatform.googleapis.com/v1"
    if found[1] in ("us", "eu"):
        return f"https://aiplatform.{found[1]}.rep.googleapis.com/v1"
    return regional.format(region=found[1])


@cache
def _tls(ca_files: tuple[str | None, ...], cert: str | None, key: str | None, passphrase: str | None) -> ssl.SSLContext:
    import certifi

    context = ssl.create_default_context()
    for path in (certifi.where(), *ca_files):  # some builds of Python do not find the system's
        if path and os.path.isfile(path):
            context.load_verify_locations(path)
    if cert:
        context.load_cert_chain(cert, key, passphrase or "")
    return context
