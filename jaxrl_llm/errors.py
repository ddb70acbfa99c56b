"""Errors that are shown as a message, without a traceback."""

import contextlib
import difflib
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path


class UserError(ValueError):
    """A mistake in a config, dataset, model or reward. The message names the cause and the fix."""


class StorageError(OSError):
    """The run's folder could not be written."""


class ServerError(RuntimeError):
    """A vLLM server failed. A run ends with it only when no server is left."""


class RewardError(RuntimeError):
    """A reward was late, or its process or server failed."""


class EpisodeError(RuntimeError):
    """An environment was late, or its episode could not begin."""


class HostError(RuntimeError):
    """Another of the run's hosts failed, or is out of step with this one."""


def exit_status(command: Callable[[Sequence[str]], None], flags: Sequence[str]) -> int:
    """Runs a command, and prints the message of any of the errors above."""
    try:
        command(flags)
    except (UserError, StorageError, ServerError, RewardError, EpisodeError, HostError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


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
        raise StorageError(
            f"Can't write {path}: {brief(error)}. Earlier checkpoints are intact: "
            "fix the cause, such as a full disk, and run the same command to resume."
        ) from error


@contextlib.contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Around an import."""
    try:
        yield
    except ImportError as error:
        raise UserError(f"{what} needs the {extra} extra: pip install '.[{extra}]' in the repository.") from error


def brief(error: Exception) -> str:
    """Without the pages of detail that tensorstore appends in brackets."""
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0].strip(" .\n") or repr(error)
