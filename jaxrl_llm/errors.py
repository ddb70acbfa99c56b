"""Errors that are shown as a message, without a traceback."""

import contextlib
import difflib
import errno
import signal
import socket
import ssl
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from jaxrl_llm.safe_text import for_terminal, guard_log

# Exceptions, by name, since each HTTP client has its own: Python's, aiohttp's, httpx's and botocore's.
_BROKEN_CONNECTIONS = {
    *("ConnectionError", "TimeoutError", "IncompleteRead", "SSLEOFError"),
    *("ClientConnectionError", "ClientPayloadError"),
    *("NetworkError", "TimeoutException", "RemoteProtocolError"),
    "HTTPClientError",
}
# A completion's program causes these too, by exiting or hanging.
_AMBIGUOUS = {"BrokenPipeError", "ConnectionResetError", "TimeoutError", "TimeoutException"}
_HTTP_CLIENTS = ("http", "urllib", "aiohttp")  # how their modules' names begin

guard_log()  # here, since whatever logs has imported this module


class _Shown(Exception):
    """Its message may quote a URL, a row or a model's text."""

    def __str__(self) -> str:
        return for_terminal(super().__str__())


class UserError(_Shown, ValueError):
    """A mistake in a config, dataset, model or reward. The message names the cause and the fix."""


class StorageError(_Shown, OSError):
    """A file could not be written."""


class ServerError(_Shown, RuntimeError):
    """A server of data, models or samples failed, and the same command may work later."""


class RewardError(_Shown, RuntimeError):
    """A reward was late, or its process or server failed."""


class EpisodeError(_Shown, RuntimeError):
    """An environment was late, or its episode could not begin."""


class HostError(_Shown, RuntimeError):
    """Another of the run's hosts failed, or is out of step with this one."""


def exit_status(command: Callable[[Sequence[str]], None], flags: Sequence[str]) -> int:
    """Runs a command, and prints the message of any of the errors above."""
    try:
        command(flags)
    except _Shown as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception:
        sys.excepthook = lambda *error: sys.stderr.write(for_terminal("".join(traceback.format_exception(*error))))
        raise
    return 0


def is_outage(error: BaseException | None, *, of_completion: bool = False) -> bool:
    """Whether a server or the network failed, rather than the request. Libraries wrap the error that tells.

    Set `of_completion` if the error came from a reward, environment or tool that was handling a model's completion.
    Such code may report an outage by raising a plain ConnectionError.
    """
    is_broken, seen = False, []
    while error is not None and error not in seen:
        seen.append(error)
        if of_completion and type(error) is ConnectionError:
            return True
        holders = error, getattr(error, "response", None)
        statuses = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code"))
        if status := next((x for x in statuses if isinstance(x, int) and 400 <= x < 600), None):
            return status >= 500 or status in (408, 429)
        if isinstance(error, socket.gaierror):
            return error.errno == socket.EAI_AGAIN  # else the name is misspelt
        if isinstance(error, ssl.SSLCertVerificationError):
            return False
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if not (of_completion and kinds & _AMBIGUOUS) or _is_from_http(error):
            is_broken |= bool(kinds & _BROKEN_CONNECTIONS)
        is_broken |= isinstance(error, OSError) and error.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH)
        error = error.__cause__ or error.__context__
    return is_broken


def _is_from_http(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(str(name).startswith(_HTTP_CLIENTS) for name in (type(error).__module__, *modules))


def failure(message: str, cause: BaseException) -> ServerError | UserError:
    """What to raise when something outside can't be read. Launchers start again after an outage, but not a mistake."""
    return ServerError(message) if is_outage(cause) else UserError(message)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append that suggests the nearest of `known`, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


@contextlib.contextmanager
def writing(path: Path, reported_as: type[Exception] = OSError) -> Iterator[None]:
    """Turns a failed write into a StorageError. Some libraries report a full disk as another type than OSError."""
    try:
        yield
    except StorageError:
        raise
    except (OSError, reported_as) as error:
        raise StorageError(f"Can't write {path}: {brief(error)}. Fix that, and run the same command again.") from error


@contextlib.contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Turns a failed import into a message that says which extra to install."""
    try:
        yield
    except ImportError as error:
        raise UserError(f"{what} needs the {extra} extra: pip install '.[{extra}]' in the repository.") from error


def brief(error: BaseException) -> str:
    """The error's message, without the pages of detail that tensorstore appends in brackets."""
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0].strip(" .\n") or repr(error)
