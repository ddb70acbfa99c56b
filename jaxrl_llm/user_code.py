"""Finds the Python files and functions that a config names."""

import dis
import functools
import hashlib
import importlib
import importlib.machinery
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import UserError, did_you_mean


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
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{key}: {source} has no function {name!r}.{did_you_mean(name, dir(module))}")
    return function


def check_takes_one_argument(function: Any, key: str, argument: str) -> None:
    try:
        inspect.signature(function).bind(None)
    except TypeError as error:
        raise UserError(f"{key} should be a function of one argument, {argument}: {error}.") from None


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def fingerprint(value: Any) -> str:
    """Changes with a function's code, its helpers and the constants it uses, and is the same in every process.

    Lists, dicts and other objects that it refers to don't count: they are often records of its calls.
    """
    return hashlib.sha256(_describe(value, depth=4).encode()).hexdigest()[:12]


def _describe(value: Any, depth: int) -> str:
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if isinstance(own := getattr(value, "fingerprint", None), str):  # a built-in's, which outlasts changes to its code
        return own
    if isinstance(value, tuple):
        return "|".join(_describe(part, depth) for part in value)
    if isinstance(value, types.CodeType):
        return _describe((value.co_code, value.co_consts, value.co_names), depth)
    if depth == 0 or not callable(value) or isinstance(value, type):
        return type(value).__name__
    return _describe(_parts(inspect.unwrap(value)), depth - 1)


def _parts(function: Any) -> tuple[Any, ...]:
    if isinstance(function, functools.partial):
        return function.func, function.args, tuple(function.keywords.items())
    if not inspect.isfunction(function):
        owner = getattr(function, "__self__", function)
        method = getattr(function, "__func__", type(function).__call__)
        return method if inspect.isfunction(method) else None, tuple(getattr(owner, "__dict__", {}).values())
    used = [function.__globals__.get(x.argval) for x in instructions(function.__code__) if x.opname == "LOAD_GLOBAL"]
    # An imported function is a library's, and may change with its version.
    own = (value for value in used if not callable(value) or getattr(value, "__module__", "") == function.__module__)
    bound = (*inspect.getclosurevars(function).nonlocals.values(), *(function.__kwdefaults__ or {}).values())
    return function.__code__, function.__defaults__, bound, tuple(own)


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Its own, then those of the functions inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from instructions(inner)
