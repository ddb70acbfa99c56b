"""Runs a completion's code against its row's tests, in a sandbox."""

import ast
import contextlib
import dataclasses
import json
import math
import re
import secrets
import shlex
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import Any

from jaxrl_llm.errors import UserError
from jaxrl_llm.rewards.interface import RewardInput, Score
from jaxrl_llm.sandbox import Sandbox, SandboxError, Settings
from jaxrl_llm.sandbox.files import put_files, read_files

_BLOCK = re.compile(r"```([^\n`]*)\n(.*?)(?:^[ \t]*```|```[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)
# A test has passed when its random mark is printed after it. An early exit prints none, whatever its status.
_HARNESS = """
def main():
    import json, os, sys, types
    code, tests = json.load(sys.stdin)
    os.ftruncate(0, 0)
    report, write, run = os.dup(1), os.write, exec
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    tests = [(mark.encode(), compile(test, "test", "exec")) for mark, test in tests.items()]
    names = vars(sys.modules.setdefault("solution", types.ModuleType("solution")))
    number = int.from_bytes(os.urandom(3), "big") + 1000
    decoys = object(), number, number / 7, str(number), [number], (number,), {number}, {number: number}

    def equals(value, decoy):
        try:
            return bool(value == decoy)
        except Exception:
            return False

    def compared(value):  # fails for an object that claims to equal whatever it meets
        left, seen = [value], set()
        while left:
            if type(item := left.pop()) in (int, float, str, bool, bytes) or id(item) in seen:
                continue
            seen.add(id(item))
            if type(item) not in (list, tuple, set, dict):
                assert not any(equals(item, decoy) for decoy in decoys)
            if isinstance(item, (list, tuple, set, frozenset, dict)):
                left += [*item, *item.values()] if isinstance(item, dict) else item
        return value

    run(code, names)
    for mark, test in tests:
        names["_compared"] = compared
        try:
            run(test, names)
        except BaseException:
            continue
        write(report, mark)
    os._exit(0)
main()
"""
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_UNITTEST = """
import unittest
assert unittest.TextTestRunner().run(unittest.TestLoader().loadTestsFromTestCase({})).wasSuccessful()
"""


def passes_tests(item: RewardInput, settings: Settings, seconds: float = math.inf) -> Score:
    """The tests that are left after `seconds` count as failed."""
    tests, deadline = _tests(item), time.monotonic() + seconds
    if not tests:
        return Score()
    blocks = _BLOCK.findall(item.text)
    blocks = [block for block in blocks if block[0].strip().lower().startswith("py")] or blocks
    code = textwrap.dedent(blocks[-1][1] if blocks else item.text)
    passed = 0
    with contextlib.suppress(SandboxError):  # the completion brought it down; one that can't start is a UserError
        for has_passed in (_statements if isinstance(tests[0], str) else _cases)(code, tests, item, settings):
            passed += has_passed
            if time.monotonic() > deadline:
                break
    return Score(float(passed == len(tests)), extras={"share": passed / len(tests)})


def _statements(code: str, tests: list[str], item: RewardInput, settings: Settings) -> Iterator[bool]:
    marked = {secrets.token_hex(8): test for test in tests}
    with Sandbox(dataclasses.replace(settings, output_bytes=16 * len(tests) + 512)) as sandbox:
        put_files(sandbox, read_files(item.columns.get("files")))
        _check_imports(sandbox, tests, item.where)
        output = sandbox.run(f"python3 -c {shlex.quote(_HARNESS)}", json.dumps([code, marked])).output
    return (mark in output for mark in marked)


def _check_imports(sandbox: Sandbox, tests: list[str], where: str) -> None:
    """Refuses tests that import what the sandbox lacks, which would silently fail every completion."""
    statements = [node for test in tests for node in ast.parse(test).body]
    names = {alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module or "" for node in statements if isinstance(node, ast.ImportFrom)}
    if wanted := sorted({name.partition(".")[0] for name in names} - {"", "solution", *sys.stdlib_module_names}):
        program = f"import importlib.util; print(*(x for x in {wanted} if not importlib.util.find_spec(x)))"
        if (found := sandbox.run("python3 -", program)).output.strip() and not found.status:
            raise UserError(
                f"The tests of {where} import {found.output.strip()}, which the sandbox lacks. "
                "Name an image that has it in sandbox.image. The completion's own code is the module `solution`."
            )


def _cases(code: str, cases: list[dict[str, str]], item: RewardInput, settings: Settings) -> Iterator[bool]:
    """The expected output never enters the sandbox."""
    most = settings.output_bytes + 2 * max(len(case["output"].encode(errors="replace")) for case in cases)
    with Sandbox(dataclasses.replace(settings, output_bytes=most)) as sandbox:
        put_files(sandbox, read_files(item.columns.get("files")))
        sandbox.put("solution.py", code)
        for case in cases:
            output, status, limit = sandbox.run("PYTHONUNBUFFERED= python3 solution.py 2>/dev/null", case["input"])
            if limit:  # or a loop would cost the time limit once for each case
                return
            yield not status and _trimmed(output) == _trimmed(case["output"])


def _trimmed(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _tests(item: RewardInput) -> list[Any]:
    """A row's tests: either all Python statements, or all cases with an input and an output."""
    own = item.columns.get("tests")
    tests = item.gold if own is None else own
    try:
        tests = _listed(tests)
        if all(isinstance(x, dict) and x.get("input") is not None and x.get("output") is not None for x in tests):
            return [{key: _as_text(case[key]) for key in ("input", "output")} for case in tests]
        if not all(isinstance(x, str) for x in tests):
            raise ValueError("they must be Python statements, or cases with an input and an output")
        if own is None and not any("assert" in x for x in tests):
            return []
        return _runnable(tests, item.columns.get("entry_point"))
    except (SyntaxError, ValueError) as error:
        if own is None:
            return []  # an answer of another kind
        raise UserError(f"The tests of {item.where} can't be run: {error}.") from error


def _listed(tests: Any) -> list[Any]:
    if isinstance(tests, str):
        with contextlib.suppress(ValueError):
            tests = json.loads(tests)
    match tests:
        case {"inputs": [*inputs], "outputs": [*outputs]} if not tests.get("fn_name"):
            if len(inputs) != len(outputs):
                raise ValueError(f"they have {len(inputs)} inputs and {len(outputs)} outputs")
            return [{"input": x, "output": y} for x, y in zip(inputs, outputs, strict=True)]
    return [x for x in (tests if isinstance(tests, list | tuple) else [tests]) if x is not None and str(x).strip()]


def _as_text(value: Any) -> str:
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


def _runnable(tests: list[str], entry_point: str | None) -> list[str]:
    """Tests in the styles of pytest, unittest and HumanEval only define things, which any completion would pass."""
    bodies = [list(_top_level(ast.parse(textwrap.dedent(test)).body)) for test in tests]
    for body in bodies:
        called = {ast.unparse(node.func) for node in _executed(body) if isinstance(node, ast.Call)}
        for node in list(body):
            if isinstance(node, _DEFINITIONS) and node.name not in called:
                body += ast.parse("\n".join(_calls(node, entry_point))).body
    statements = [statement for body in bodies for statement in body]
    used = {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
    if "check" not in used and any(isinstance(x, ast.FunctionDef) and x.name == "check" for x in statements):
        raise ValueError("nothing calls their check(candidate), which needs an entry_point column")
    if not any(isinstance(node, ast.Assert | ast.Call) for node in _executed(statements)):
        raise ValueError("they assert and call nothing")
    _guard_comparisons(statements)
    return ["\n".join(map(ast.unparse, body)) for body in bodies]


def _guard_comparisons(statements: list[ast.stmt]) -> None:
    """Passes what they compare through the harness's check, except a test's own `mock.ANY`."""

    def guarded(node: ast.expr) -> ast.expr:
        is_spared = isinstance(node, ast.Constant | ast.Starred) or re.search(r"\bANY\b", ast.unparse(node))
        return node if is_spared else ast.Call(ast.Name("_compared"), [node], [])

    for node in [node for statement in statements for node in ast.walk(statement)]:
        match node:
            case ast.Compare():
                node.left, *node.comparators = map(guarded, [node.left, *node.comparators])
            case ast.Call(func=ast.Attribute(attr=name)) if name.startswith("assert"):
                node.args = list(map(guarded, node.args))


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that a script would run, without any call of a test runner, which would exit."""
    for node in body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from _top_level(node.body)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare | ast.BoolOp | ast.UnaryOp):
            yield ast.Assert(node.value)  # else `f(2) == 4` would pass whatever f gave
        elif not (isinstance(node, ast.Expr) and re.search(r"\b(unittest|pytest)\.main\(", ast.unparse(node))):
            yield node


def _executed(body: list[ast.stmt]) -> list[ast.AST]:
    return [node for statement in body if not isinstance(statement, _DEFINITIONS) for node in ast.walk(statement)]


def _calls(node: ast.stmt, entry_point: str | None, owner: str = "") -> list[str]:
    match node:
        case ast.ClassDef(name=name) if any(ast.unparse(base).endswith("TestCase") for base in node.bases):
            return [_UNITTEST.format(name)]
        case ast.ClassDef(name=name) if name.startswith("Test"):
            return [call for method in node.body for call in _calls(method, None, f"{name}().")]
        case ast.FunctionDef(name="check") if entry_point:
            return [f"check({entry_point})"]
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) if name.startswith("test"):
            if isinstance(node, ast.AsyncFunctionDef) or len(node.args.args) - len(node.args.defaults) > bool(owner):
                raise ValueError(f"{name} is async or takes arguments, and is not run by pytest")
            return [f"{owner}{name}()"]
    return []
