"""Finds the Python files and functions that a config names."""

import contextlib
import functools
import hashlib
import importlib
import importlib.machinery
import inspect
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import UserError, did_you_mean

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def load_file(path: Path, key: str, text: bytes | None = None) -> types.ModuleType:
    """Runs a Python file as a module. As for a script, it can import the files beside it."""
    if text is None and not path.is_file():
        raise UserError(f"{key}: there is no file {path} (looked from {Path.cwd()}).")
    path = path.resolve()
    module = types.ModuleType(f"_jaxrl_llm_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up by name
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # From source, since cached bytecode misses an edit made within the same second.
        loader = importlib.machinery.SourceFileLoader(module.__name__, str(path))
        exec(loader.source_to_code(text or path.read_bytes(), str(path)), module.__dict__)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{key}: {where} failed to load: {type(error).__name__}: {error}") from error
    return module


def load_function(
    spec: str, key: str, text: bytes | None = None, modules: dict[str, types.ModuleType] | None = None
) -> Callable[..., Any]:
    """Resolves `file.py:function` or `module:function`. `key` is the config key to blame, and `text` the file's.

    A file is run anew, unless it is in `modules`, which it is then added to.
    """
    if not callable(function := load_name(spec, key, text, modules)):
        raise UserError(f"{key}: {spec} is not a function, but {function!r}.")
    return function


def load_name(
    spec: str, key: str, text: bytes | None = None, modules: dict[str, types.ModuleType] | None = None
) -> Any:
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UserError(f"{key}: {spec!r} should be file.py:function or module:function.")
    if source.endswith(".py"):
        modules = {} if modules is None else modules
        module = modules[source] = modules.get(source) or load_file(Path(source).expanduser(), key, text)
    else:
        try:
            module = importlib.import_module(source)
        except Exception as error:
            raise UserError(f"{key}: can't import {source!r} ({error!r}). For a file, write file.py:{name}.") from error
    if (found := getattr(module, name, None)) is None:
        raise UserError(f"{key}: {source} has no function {name!r}.{did_you_mean(name, dir(module))}")
    return found


def check_takes_one_argument(function: Any, key: str, argument: str) -> None:
    try:
        inspect.signature(function).bind(None)
    except TypeError as error:
        raise UserError(f"{key} should be a function of one argument, {argument}: {error}.") from None


def without_partials(function: Callable[..., Any]) -> Callable[..., Any]:
    return without_partials(function.func) if isinstance(function, functools.partial) else function


def name_of(function: Callable[..., Any]) -> str:
    function = without_partials(function)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def is_library(module: str) -> bool:
    """Whether it is installed, unlike a user's script, notebook or project."""
    name, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    return name != "__main__" and (name in (*sys.stdlib_module_names, "jaxrl_llm") or file.startswith(_LIBRARIES))


def source_hash(entry: Any) -> str | None:
    """Hashes a function's or class's own source, or the whole file of `file.py:function` or `module:function`.

    The numbers and strings that a partial binds count too. None where there is no source to read.
    """
    bound = ""
    while isinstance(entry, functools.partial):
        bound += "".join(repr(x) for x in (*entry.args, *entry.keywords.values()) if isinstance(x, str | int | float))
        entry = entry.func
    with contextlib.suppress(OSError, TypeError, ValueError):
        if not isinstance(entry, str):
            entry = inspect.unwrap(entry)
            text = inspect.getsource(entry if inspect.isroutine(entry) or inspect.isclass(entry) else type(entry))
            return hashlib.sha256((text + bound).encode()).hexdigest()[:12]
        source = entry.rpartition(":")[0]
        file = source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", "")
        return hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()[:12]
    return None
