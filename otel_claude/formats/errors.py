"""What an HTTP library's errors and a response's status tell us. They go by name, so that no library is imported."""

from __future__ import annotations

import traceback
from types import FrameType

from .encoding import as_dict
from .messages import error_type as event_error_type

_STATUS_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_TIMEOUTS = {"APITimeoutError", "TimeoutException", "ReadTimeoutError", "ConnectTimeoutError"}
_LOST_CONNECTIONS = {"APIConnectionError", "TransportError", "HTTPClientError"}
_NEVER_LEFT = {
    *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"),
    *("WriteError", "WriteTimeout", "LocalProtocolError"),
}
# The aiohttp transport reports these as a failure to connect, though the request had gone.
_LEFT_AFTER_ALL = {"ServerDisconnectedError", "SocketTimeoutError", "ClientOSError"}
# Where a cancelled call can be before its request has left: in the pool's queue, connecting, or being signed.
_BEFORE_LEAVING = {"wait_for_connection", "_connect", "connect", "_prepare_options", "_prepare_request"}
_RUN_HOOKS = {"_send_handling_auth", "_do_get_response"}  # of httpx and botocore


def status_type(status: int) -> str:
    return _STATUS_TYPES.get(status) or str(status)


def error_type(error: BaseException) -> str | None:
    """In the words of the SDK's own spans. Cancellation is no error."""
    kinds = _kinds(error)
    if "APIStatusError" in kinds:
        status = getattr(error, "status_code", 0)
        in_stream = as_dict(getattr(error, "body", None)).get("error")
        return status_type(status) if status >= 300 else event_error_type(in_stream)
    if kinds & _TIMEOUTS:
        return "client_timeout_error"
    if kinds & _LOST_CONNECTIONS:
        return "connection_error"
    return type(error).__name__ if isinstance(error, Exception) else None


def may_be_billed(error: BaseException) -> bool:
    """Whether the API may have done the work, though the client raised this."""
    kinds = _kinds(error)
    cause = error.__cause__ if "APIConnectionError" in kinds else error
    # An event hook or auth flow can raise anything, even a connection error of its own, so where counts before what.
    if frames := _sending_frames(error) or _sending_frames(cause):
        outermost = next(iter(frames.values()))
        if _has_billed_response(frames.get("_send_handling_redirects", outermost)):
            return True
        if "_send_handling_auth" in frames and "_send_single_request" not in frames:
            return False
    if not isinstance(error, Exception):  # cancelled or interrupted
        return _BEFORE_LEAVING.isdisjoint(frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    if not kinds & _LOST_CONNECTIONS:
        return False
    underneath = cause.__cause__ if cause else None
    return type(cause).__name__ not in _NEVER_LEFT or type(underneath).__name__ in _LEFT_AFTER_ALL


def is_gateways_timeout(status: int, body: bytes | None, media: str) -> bool:
    """A gateway that gives up leaves the model writing. The API's own 504 is an error in its own form, and is free."""
    is_the_apis = "json" in media if body is None else b"timeout_error" in body or b"api_error" in body
    return status in (504, 524) and not is_the_apis


def _sending_frames(error: BaseException | None) -> dict[str, FrameType]:
    """By name, its traceback from the first frame that runs the user's code, down to any request which that makes."""
    frames: dict[str, FrameType] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__ if error is not None else None):
        runs_hooks = frame.f_code.co_name in _RUN_HOOKS
        if runs_hooks and frames:
            break
        if runs_hooks or frames:
            frames.setdefault(frame.f_code.co_name, frame)
    return frames


def _has_billed_response(frame: FrameType) -> bool:
    response = next((value for value in frame.f_locals.values() if hasattr(value, "status_code")), None)
    if response is None:
        return False
    status: int = response.status_code
    return status < 300 or is_gateways_timeout(status, None, response.headers.get("content-type", ""))


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}
