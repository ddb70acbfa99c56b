"""What a command may write to."""

from collections.abc import Callable
from pathlib import Path

from jaxrl_llm import storage
from jaxrl_llm.errors import UserError


def new_path(name: str, is_folder: bool = True, may_replace: Callable[[Path], bool] | None = None) -> Path:
    """Refuses a path that exists, or whose temporary names do. An empty folder or a file it `may_replace` is free."""
    path = storage.absolute(storage.locate_output(name))
    is_empty = is_folder and path.is_dir() and not any(path.iterdir())
    is_free = is_empty or (may_replace and path.is_file() and may_replace(path))
    for taken in [path] * (not is_free) + [path.with_name(path.name + end) for end in (".partial", ".replaced")]:
        if taken.exists():
            raise UserError(f"{taken} already exists. Remove it, or choose another output.")
    return path
