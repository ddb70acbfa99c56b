"""The files that a row puts in a sandbox."""

import json
from pathlib import PurePosixPath
from typing import Any

from jaxrl_llm.errors import UserError
from jaxrl_llm.sandbox.client import Sandbox


def read_files(files: Any) -> dict[str, str]:
    try:
        parsed = json.loads(files) if files and isinstance(files, str) else files
        # Parquet gives each row the keys of all rows, or a map as pairs.
        found = {path: text for path, text in dict(parsed or {}).items() if text is not None}
        for path, text in found.items():
            if not isinstance(text, str) or PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
                raise ValueError(f"see {path!r}")
    except (TypeError, ValueError) as error:
        raise UserError(f"A row's files must map relative paths to text: {error}.") from error
    return found


def put_files(sandbox: Sandbox, files: dict[str, str]) -> None:
    try:
        for path, text in files.items():
            sandbox.put(path, text)
    except OSError as error:  # not the model's mistake
        raise UserError(f"A row's files can't be put in the sandbox: {error}.") from error
