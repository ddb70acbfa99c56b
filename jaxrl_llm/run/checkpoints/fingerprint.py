"""What makes a run the same run: all that a checkpoint records of its inputs, and that a resume compares."""

import dataclasses
import os
import re
from typing import Any

from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.models.hf import fingerprint
from jaxrl_llm.safe_text import redact_config

START_WEIGHTS = "the weights of model.name"  # this and the following are keys of `RunFingerprint.fingerprints`
CRITIC_WEIGHTS, CRITIC_BASE = "the critic's start weights", "the model that the critic is built on"
START_OF = "the start weights of "  # followed by a role of a user's loop, other than the policy
GIVEN = "fit's "  # followed by the name of an argument that replaced a config key
MODEL_KEYS = ("model.name", "model.adapter", "reference.name", "teacher.name", "critic.name")
CODE_KEYS = (
    "reward.functions",
    "loss.type",
    "loss.advantage",
    "env.name",
    "env.tools",
    "env.parser",
    "agent.function",
    "rollout.logits_processor",
    "method",
    "optimizer.name",
)
_BY_CONTENT = (*MODEL_KEYS, "data.chat_template")
_SHAPE_THE_SCORE = ("eval.max_rows", "eval.max_new_tokens", "eval.samples", "eval.temperature")
_WITH_PATHS = (*CODE_KEYS, "data.train", "data.eval")


@dataclasses.dataclass(frozen=True)
class RunFingerprint:
    """Format 1 has only the first three fields."""

    config: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]  # of what the config only names: weights, rows and a chat template
    directory: str  # that the config's relative paths start from
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # that are not the config's, such as rope_theta
    functions: dict[str, str] = dataclasses.field(default_factory=dict)  # hashes of the user's source code and queries
    chat_template: str | dict[str, str] | None = None
    dtype: str = "float32"  # that the run computes in

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", redact_config(self.config))  # also of a checkpoint that holds a secret

    def differences(self, now: "RunFingerprint") -> list[str]:
        """Describes each difference that would make `now` another run."""
        contents = self.changed_settings(now.settings) + [
            f"{name} changed" for name in self.fingerprints | now.fingerprints if not self.has_same(name, now)
        ]
        keys = [
            name
            for name, key in SCHEMA.items()
            if not key.may_change
            and self.config[name] != now.config[name]
            and self._resolved(name) != now._resolved(name)
            and (contents or name not in _BY_CONTENT)
        ]
        return [f"{name}: {self.config[name]!r} -> {now.config[name]!r}" for name in keys] + contents

    def has_same(self, name: str, now: "RunFingerprint") -> bool:
        if name.startswith(GIVEN):  # a function may be edited, but not added or left out
            return (name in self.fingerprints) == (name in now.fingerprints)
        return fingerprint.matches(self.fingerprints.get(name), now.fingerprints.get(name))

    def changed_settings(self, now: dict[str, Any]) -> list[str]:
        return _changes(self.settings, now)

    def changed_evaluation(self, now: "RunFingerprint") -> list[str]:
        return [key for key in _SHAPE_THE_SCORE if self.config[key] != now.config[key]]

    def changed_functions(self, now: "RunFingerprint") -> list[str]:
        return _changes(self.functions, now.functions)

    def _resolved(self, name: str) -> Any:
        """A key's value, with each path in it spelt in one way."""

        def resolve(word: re.Match[str]) -> str:
            path = os.path.join(self.directory, os.path.expanduser(text := word[0].strip()))
            return os.path.realpath(path) if "/" in text or os.path.exists(path) else text

        return re.sub(r"[^,=:]+", resolve, self.config[name]) if name in _WITH_PATHS else self.config[name]


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Compares only the names that both have, since a release may record more than the one before."""
    return [f"{name}: {value!r} -> {now[name]!r}" for name, value in before.items() if now.get(name, value) != value]
