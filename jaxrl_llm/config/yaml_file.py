"""A YAML config's values. They stay text, for each key's own type to parse: YAML makes `1e-5` a string, `007` a 7."""

import contextlib
import json
from pathlib import Path
from typing import Any

import yaml

from jaxrl_llm.config.keys import JSON_KEYS
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.errors import UserError

_SECTIONS = {name.rpartition(".")[0] for name in SCHEMA}


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, names = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: quote text that begins with a bracket")
            if key.value in names:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
            names.add(key.value)
        return node

    def value(self, node: yaml.Node, path: str) -> Any:
        """`path` is its dotted key, with a dot at the end."""
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)  # which follows each <<
            return {key.value: self.value(item, f"{path}{key.value}.") for key, item in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, path) for item in node.value]
        kind = node.tag.rpartition(":")[2]
        if path[:-1] in JSON_KEYS or not path.startswith(tuple(f"{name}." for name in JSON_KEYS)):
            return node.value if kind != "null" else {} if path[:-1] in _SECTIONS else ""
        if kind in ("bool", "null"):
            return self.construct_object(node)
        with contextlib.suppress(ValueError):  # a date or a time stays text, which is all that JSON has for it
            if kind in ("int", "float"):
                return int(node.value, 0) if kind == "int" else float(node.value)
            if not node.style and "e" in node.value.lower():  # type: ignore[attr-defined]
                return json.loads(node.value)
        return node.value


def read_yaml(path: Path) -> dict[str, Any]:
    """Leaves out top-level keys that begin with x-, which exist to hold YAML anchors."""
    try:
        loader = _Loader(path.read_text(encoding="utf-8-sig"))
        loader.name = path.name
        content = (node := loader.get_single_node()) and loader.value(node, "")
    except UnicodeError as error:
        raise UserError(f"--config: {path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (OSError, yaml.YAMLError, RecursionError, KeyError) as error:
        raise UserError(f"--config: can't read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"--config: {path} should hold keys and values, such as `steps: 50`.")
    return {name: value for name, value in content.items() if not name.startswith("x-")}
