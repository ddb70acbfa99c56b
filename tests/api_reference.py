"""docs/api.md, from the signatures and docstrings of what the package exports."""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
from typing import NamedTuple

from jaxrl_llm.config.schema import SCHEMA

MODULES = ("jaxrl_llm", "jaxrl_llm.losses", "jaxrl_llm.rewards", "jaxrl_llm.envs")
# Their arguments are the config's keys with this prefix, and share those keys' descriptions.
KEYS = {"Objective": "loss.", "grpo_loss": "loss.", "rloo_loss": "loss.", "EnvConfig": "env."}
KEYS |= {"SandboxSettings": "sandbox.", "ServerConfig": "rollout.server_"}
# A user never constructs these.
ONLY_RECEIVED = {"Model", "TrainState", "Outputs", "Batch", "Counts", "Groups", "Episode", "Context", "Result"}
ONLY_RECEIVED |= {"Forward", "Client"}
# What only the package calls.
INTERNAL = r"(Jax|Vllm)Sampler\..*|Run\.(begin|close_step|rescue)|Rollouts\.(start|is_stranded|[gs]et_state)"
INTERNAL += r"|TrainState\.at_step|Model\.for_jit|ServerConfig\.reserved|Episode\.results"
INTERNAL += r"|Forward\.(decoded|outputs|scored_count)"
INTRODUCTION = """\
# API

Everything that the package exports, from its docstrings. [Your own loop](loop.md) shows how the parts fit together.
A name that is not on this page is internal, and may change.
"""


class Entry(NamedTuple):
    name: str
    value: object

    @property
    def doc(self):
        return inspect.cleandoc(self.value.__doc__ or "")

    @property
    def parameters(self):
        value = self.value
        if inspect.isclass(value):
            is_record = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
            is_made = is_record or ("__init__" in vars(value) and not getattr(value, "_is_protocol", False))
            if not is_made or self.name in ONLY_RECEIVED:
                return None
        elif not callable(value):
            return None
        return [x for x in inspect.signature(value).parameters.values() if x.name != "self"]

    @property
    def prose(self):
        return re.split(r"\n\n(?:Args|Attributes|Returns|Raises):\n", self.doc)[0]

    def section(self, title):
        found = re.search(rf"^{title}:\n((?: .*\n?)+)", self.doc, re.MULTILINE)
        return textwrap.dedent(found[1]) if found else ""

    def items(self, title):
        found = re.findall(r"^(\*{0,2}\w+): (.*(?:\n .*)*)", self.section(title), re.MULTILINE)
        return {name: " ".join(text.split()) for name, text in found}

    @property
    def arguments(self):
        keys = {x.name: KEYS[self.name] + x.name for x in self.parameters} if self.name in KEYS else {}
        shared = {name: SCHEMA[key] for name, key in keys.items() if key in SCHEMA}
        return {name: _described(key) for name, key in shared.items()} | self.items("Args")

    @property
    def undocumented(self):
        """Arguments that are neither listed, nor named in the code of its prose, as in a formula."""
        named = {name.lstrip("*") for name in (*self.arguments, *self.items("Attributes"))}
        named |= {word for code in re.findall(r"`([^`]*)`", self.prose) for word in re.findall(r"\w+", code)}
        return [x.name for x in self.parameters or () if x.name not in named]


def entries(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            continue
        yield Entry(name, value)
        for member, raw in vars(value).items() if inspect.isclass(value) else ():
            is_code = inspect.isfunction(raw) or isinstance(raw, property | functools.cached_property | classmethod)
            is_public = not member.startswith("_") and not re.fullmatch(INTERNAL, f"{name}.{member}")
            if is_code and is_public and raw.__doc__:
                yield Entry(f"{name}.{member}", getattr(value, member))


def reference():
    parts = [INTRODUCTION]
    for module in MODULES:
        found = list(entries(module))
        names = [f"[`{x.name}`](#{x.name.lower()})" for x in found if "." not in x.name]
        parts += [f"## {module}\n", textwrap.fill(", ".join(names), 120, break_on_hyphens=False) + "\n"]
        parts += map(_render, found)
    return "\n".join(parts)


def _described(key):
    """Its first sentence, since the rest may be of defaults that only a config has."""
    return key.help.partition(". ")[0].rstrip(".") + (f". Values: {key.rule.text}." if key.rule else ".")


def _render(entry):
    parts = [f"{'####' if '.' in entry.name else '###'} {entry.name}\n"]
    if not (callable(entry.value) or hasattr(entry.value, "__get__")):  # a constant, which has no docstring
        return f"{parts[0]}\nA mapping with the keys {', '.join(f'`{key}`' for key in entry.value)}.\n"
    if entry.parameters is not None:
        parts.append(f"```text\n{_signature(entry)}\n```\n")
    parts.append(entry.prose + "\n")
    for heading, rows in (("Argument", entry.arguments), ("Attribute", entry.items("Attributes"))):
        if rows:
            lines = ["| `{}` | {} |\n".format(name, text.replace("|", r"\|")) for name, text in rows.items()]
            parts.append(f"| {heading} | Meaning |\n|---|---|\n{''.join(lines)}")
    if returned := entry.section("Returns"):
        parts.append(f"**Returns:** {returned.strip()}\n")
    parts += [f"**Raises `{name}`:** {text}\n" for name, text in entry.items("Raises").items()]
    return "\n".join(parts)


def _signature(entry):
    """Types as the source writes them, since their reprs differ between versions of Python and JAX."""
    node = ast.parse(textwrap.dedent(inspect.getsource(entry.value))).body[0]
    init = next((x for x in node.body if getattr(x, "name", "") == "__init__"), node)
    if isinstance(init, ast.FunctionDef):
        types = {x.arg: x.annotation for x in ast.walk(init.args) if isinstance(x, ast.arg)}
    else:
        types = {x.target.id: x.annotation for x in node.body if isinstance(x, ast.AnnAssign)}
    shown, has_star = [], False
    for x in entry.parameters:
        shown += ["*"] * (x.kind == x.KEYWORD_ONLY and not has_star)
        has_star |= x.kind in (x.KEYWORD_ONLY, x.VAR_POSITIONAL)
        stars = {x.VAR_POSITIONAL: "*", x.VAR_KEYWORD: "**"}.get(x.kind, "")
        default = "" if x.default is x.empty else f" = {'...' if repr(x.default).startswith('<') else repr(x.default)}"
        shown.append(f"{stars}{x.name}: {ast.unparse(types[x.name])}{default}")
    result = f" -> {ast.unparse(node.returns)}" if getattr(node, "returns", None) else ""
    line = f"{entry.name}({', '.join(shown)}){result}"
    return line if len(line) <= 100 else "\n".join([f"{entry.name}(", *(f"    {x}," for x in shown), f"){result}"])
