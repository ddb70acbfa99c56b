"""Decides whether a user's function can move to a worker without its owner noticing, and packs it for the trip."""

import contextlib
import dis
import functools
import inspect
import io
import marshal
import pickle
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import cloudpickle

from jaxrl_llm.rewards.workers import Loader

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, re.Pattern, PurePath)
_pickling = threading.Lock()  # since cloudpickle has one registry
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Libraries that a program sets up once, which a worker would find unset.
_TRACKERS = {"wandb", "mlflow", "trackio", "comet_ml", "tensorboardX"}
_STATEFUL = _TRACKERS | {"random", "logging", "jax", "torch", "IPython"}


def uses_a_tracker(function: Callable[..., Any]) -> bool:
    """Anywhere in its file."""
    return any(_is_among(_TRACKERS, value) for value in getattr(function, "__globals__", {}).values())


def shares_state(value: Any, seen: frozenset[int] = frozenset()) -> bool:
    """Whether it can reach something that its owner might change or read later, such as a list of its calls."""
    if isinstance(value, _CONSTANTS) or id(value) in seen:
        return False
    if isinstance(value, types.ModuleType):
        return not _is_library(value.__name__) or _is_among(_STATEFUL, value)
    if isinstance(value, types.BuiltinFunctionType):  # such as `calls.append`
        return not isinstance(value.__self__, types.ModuleType | types.NoneType)
    if (inspect.isclass(value) or inspect.isfunction(value)) and _is_library(value.__module__):
        return _is_among(_STATEFUL, value)
    if isinstance(value, functools.partial):
        parts = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, tuple | frozenset):
        parts = tuple(value)
    elif inspect.isfunction(value):
        steps = list(_instructions(value.__code__))
        stored = {step.argval for step in steps if step.opname == "STORE_DEREF"} & set(value.__code__.co_freevars)
        if stored or vars(value) or any(step.opname == "STORE_GLOBAL" for step in steps):
            return True
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "IMPORT_NAME")}
        if names & _STATEFUL or ("print" in names and sys.stdout is not sys.__stdout__):  # as in a notebook
            return True
        used = (value.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL")
        bound = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        parts = *used, *bound, *inspect.getclosurevars(value).nonlocals.values()
    else:
        return True
    return any(shares_state(part, seen | {id(value)}) for part in parts)


def as_loader(function: Callable[..., Any]) -> Loader:
    """With its code, so that a worker needn't import, and so run, the script or notebook that it is from."""
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    module = sys.modules.get(getattr(inner, "__module__", ""))
    with _pickling, contextlib.ExitStack() as stack:
        if module and not _is_library(module.__name__):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(file := io.BytesIO()).dump(function)
        return functools.partial(pickle.loads, file.getvalue())


class _Pickler(cloudpickle.Pickler):
    """Keeps the name of each function's file, for tracebacks."""

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, types.CodeType)
        return (marshal.loads, (marshal.dumps(value),)) if is_code else super().reducer_override(value)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Its own, then those of the functions inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _is_among(libraries: set[str], value: Any) -> bool:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0] in libraries


def _is_library(module: str | None) -> bool:
    name = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return name != "__main__" and (name in (*sys.stdlib_module_names, "jaxrl_llm") or file.startswith(_LIBRARIES))
