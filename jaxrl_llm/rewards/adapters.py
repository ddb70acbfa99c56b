"""How each trainer calls a reward, and what it expects back. A function's signature tells which it follows."""

import copy
import dataclasses
import inspect
import math
import numbers
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from jaxrl_llm.envs.snapshots import Snapshot
from jaxrl_llm.errors import UserError
from jaxrl_llm.rewards.interface import RewardInput, Score

Unit = Literal["batch", "group", "completion"]  # what one call gets
_OWN_ARGUMENTS = ("prompts", "completions", "completion_ids")


class RewardAdapter:
    """How the built-ins are called: with `items`, for a Score each. Rows must have one of the columns in `needs`."""

    has_environments = False  # the run has environments that are TRL's classes
    uses_devices = False  # the function runs a model on the trainer's devices

    def __init__(self, unit: Unit, needs: Sequence[str] = ()) -> None:
        self.unit, self._needs = unit, needs

    def check(self, name: str, columns: Collection[str], dataset: str) -> None:
        """Raises unless the function can be called on rows with these columns."""
        if self._needs and not set(self._needs) & set(columns):
            column = self._needs[0]
            raise UserError(
                f"reward.functions: {name} can't be called on {dataset}, which has no {column!r} column, only "
                f"{', '.join(columns) or 'prompts'}. Name the right one in data.columns, such as {column}=label."
            )

    def arguments(self, items: Sequence[RewardInput], columns: Collection[str]) -> dict[str, Any]:
        return {"items": [dataclasses.replace(item, decode=None) for item in items]}  # it holds the tokenizer

    def read(self, name: str, result: Any, items: Sequence[RewardInput]) -> list[Score]:
        return [Score(*fields) for fields in result]  # a worker returns them as lists


class _ByKeyword(RewardAdapter):
    """For a user's function, which gets those of the `offered` arguments that it names."""

    offered: tuple[str, ...]

    def __init__(self, unit: Unit, function: Callable[..., Any], needs: Sequence[str] = ()) -> None:
        super().__init__(unit, needs)
        self._signature = inspect.signature(function)
        self.uses_devices = getattr(function, "uses_devices", False) is True

    def check(self, name: str, columns: Collection[str], dataset: str) -> None:
        self._check_call(name, self.offered, dataset)
        super().check(name, columns, dataset)

    def _check_call(self, name: str, offered: Sequence[str], dataset: str) -> None:
        try:
            self._signature.bind(**self._accepted(dict.fromkeys(offered)))
        except TypeError as error:
            raise UserError(
                f"reward.functions: {name} can't be called on {dataset}: {error}. "
                f"It is called by keyword, with: {', '.join(offered)}."
            ) from None

    def _accepted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        parameters = self._signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in arguments.items() if takes_all or name in parameters}


class TrlAdapter(_ByKeyword):
    def check(self, name: str, columns: Collection[str], dataset: str) -> None:
        own = [*_OWN_ARGUMENTS, *["environments"] * self._gets_environments]
        if clash := set(columns) & set(own):
            raise UserError(f"{dataset}: rename the column {clash.pop()!r}; rewards get an argument of that name.")
        self._check_call(name, [*own, *columns], dataset)

    def arguments(self, items: Sequence[RewardInput], columns: Collection[str]) -> dict[str, Any]:
        names = dict.fromkeys([*columns, *(name for item in items for name in item.columns)])
        items = list(filter(self._is_given, items))
        lists = {name: [item.columns.get(name) for item in items] for name in names}
        lists["prompts"] = [item.prompt for item in items]
        lists["completions"] = [item.completion(has_results=not self.uses_devices) for item in items]
        # Copies, so that a function that edits its arguments can't change a row, or what the next function sees.
        copies = {name: [copy.deepcopy(x) for x in values] for name, values in self._accepted(lists).items()}
        if self._gets_environments:
            taken = ((item.transcript or {}).get("snapshot") for item in items)
            copies["environments"] = [Snapshot(text) if text else None for text in taken]
        return copies | self._accepted({"completion_ids": [copy.copy(item.ids) for item in items]})

    def read(self, name: str, result: Any, items: Sequence[RewardInput]) -> list[Score]:
        scores = iter(_one_each(name, result, list(filter(self._is_given, items))))
        return [_as_score(name, next(scores), item) if self._is_given(item) else Score() for item in items]

    @property
    def _gets_environments(self) -> bool:
        return self.has_environments and not self.uses_devices and bool(self._accepted({"environments": None}))

    def _is_given(self, item: RewardInput) -> bool:
        """A function of `environments` skips a completion that left no state: its episode failed, or it had none."""
        return not self._gets_environments or (item.transcript or {"snapshot": ""}).get("snapshot") != ""


class VerlAdapter(_ByKeyword):
    offered = ("data_source", "solution_str", "ground_truth", "extra_info")

    def arguments(self, items: Sequence[RewardInput], columns: Collection[str]) -> dict[str, Any]:
        [item] = items
        own = item.columns.get("reward_model")
        gold = own["ground_truth"] if isinstance(own, Mapping) and own.get("ground_truth") is not None else item.gold
        values = item.columns.get("data_source"), item.text, gold, item.columns.get("extra_info") or {}
        return copy.deepcopy(self._accepted(dict(zip(self.offered, values, strict=True))))

    def read(self, name: str, result: Any, items: Sequence[RewardInput]) -> list[Score]:
        return [_as_score(name, result, items[0])]


class OpenRlhfAdapter(_ByKeyword):
    offered = ("queries", "prompts", "labels")

    def arguments(self, items: Sequence[RewardInput], columns: Collection[str]) -> dict[str, Any]:
        prompts, queries = zip(*(item.decode() for item in items if item.decode), strict=True)
        labels = [copy.deepcopy(x.columns.get("label") if x.gold is None else x.gold) for x in items]
        return self._accepted({"queries": list(queries), "prompts": list(prompts), "labels": labels})

    def read(self, name: str, result: Any, items: Sequence[RewardInput]) -> list[Score]:
        found = result if isinstance(result, Mapping) else {"rewards": result}
        rewards = _plain(found.get("rewards"))
        rewards = _one_each(name, [rewards] if isinstance(rewards, int | float) else rewards, items)
        logs = found.get("extra_logs") if isinstance(found.get("extra_logs"), Mapping) else {}
        columns = {key: _plain(value) for key, value in {**(logs or {}), "scores": found.get("scores")}.items()}

        def extras(n: int) -> dict[str, Any]:
            return {key: x[n] if isinstance(x, list) and len(x) == len(items) else x for key, x in columns.items()}

        return [_as_score(name, extras(n) | {"score": rewards[n]}, item) for n, item in enumerate(items)]


def adapter_for(function: Callable[..., Any]) -> RewardAdapter:
    parameters = inspect.signature(function).parameters
    is_trls = parameters.keys() & {"completions", "completion_ids"}
    if "solution_str" in parameters and not is_trls:
        return VerlAdapter("completion", function, ["answer"] if "ground_truth" in parameters else [])
    if "queries" in parameters and not is_trls:
        return OpenRlhfAdapter("batch", function, ["answer", "label"] if "labels" in parameters else [])
    return TrlAdapter("batch", function)


def _one_each(name: str, result: Any, items: Sequence[RewardInput]) -> Sequence[Any]:
    if not isinstance(result := _plain(result), list | tuple) or len(result) != len(items):
        got = f"{len(result)} scores" if isinstance(result, list | tuple) else reprlib.repr(result)
        raise UserError(f"Reward {name} returned {got} for {len(items)} completions. Return one score for each.")
    return result


def _as_score(name: str, result: Any, item: RewardInput) -> Score:
    if isinstance(result, Mapping) and "score" in result:
        others = {str(key): _plain(value) for key, value in result.items() if key != "score"}
        extras = {key: float(x) for key, x in others.items() if isinstance(x, numbers.Real) and math.isfinite(x)}
        extracted = None if others.get("pred") is None else str(others["pred"])
        return _as_score(name, result["score"], item)._replace(extracted=extracted, extras=extras or None)
    if isinstance(result := _plain(result), list | tuple):
        by_token = [_as_number(name, value) for value in result]
        if len(by_token) != len(item.ids) or None in by_token:
            raise UserError(
                f"Reward {name} returned {reprlib.repr(result)} for a completion of {len(item.ids)} tokens. "
                "A per-token reward has a number for each of completion_ids."
            )
        return Score(math.fsum(by_token), by_token=by_token)  # type: ignore[arg-type]
    return Score(_as_number(name, result))


def _as_number(name: str, score: Any) -> float | None:
    if score is None:
        return None
    if not hasattr(score, "__float__") or isinstance(score, str) or math.isinf(score):
        raise UserError(f"Reward {name} returned {reprlib.repr(score)}. A score is a finite number, or None.")
    return None if math.isnan(score) else float(score)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
