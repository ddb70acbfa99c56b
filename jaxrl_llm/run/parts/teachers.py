"""From a config's `teacher` keys to who teaches each row."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import FrozenConfigDict

from jaxrl_llm.config.keys import split_list
from jaxrl_llm.data.batch import Example
from jaxrl_llm.data.chat.hints import with_hint
from jaxrl_llm.data.chat.prompts import PromptEncoder
from jaxrl_llm.data.formats.layouts import template_fields
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.errors import UserError
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.on_policy_distill import on_policy_distill
from jaxrl_llm.models.hf import fingerprint
from jaxrl_llm.rewards.loading import split_route
from jaxrl_llm.run.parts.methods import objective_of, reduction_of
from jaxrl_llm.sampling.sampler import SamplingParams
from jaxrl_llm.sampling.vllm.addresses import base_url
from jaxrl_llm.sampling.vllm.teacher import TeacherServers
from jaxrl_llm.training.logprobs import Logprobs


class Teacher(NamedTuple):
    role: str  # `policy`, if it is the policy itself
    entry: str
    route: str = ""  # the data sources that it teaches, joined by bars. If empty, all the remaining rows
    servers: TeacherServers | None = None

    @property
    def sources(self) -> set[str]:
        return {source.strip().lower() for source in self.route.split("|")} - {""}

    @property
    def is_loaded(self) -> bool:
        return not self.servers and self.role != "policy"


class Teachers:
    """Only `method=online` may have several teachers, a teacher on a server, or the policy as its own teacher."""

    def __init__(self, config: FrozenConfigDict) -> None:
        self._config, name, self._is_online = config, config.teacher.name, config.method == "online"
        self.each = [Teacher("teacher", name)] * bool(name and not self._is_online)
        for route, entry in map(split_route, split_list(name) if self._is_online else ()):
            assert isinstance(entry, str)
            is_served, kinds = entry.startswith(("http://", "https://")), [x.role.split()[0] for x in self.each]
            servers = TeacherServers(entry.split("|"), config.rollout.wait_seconds) if is_served else None
            kind = "server" if servers else "policy" if entry == "policy" else "teacher"
            role = f"{kind} {kinds.count(kind) + 1}" if kind in kinds and kind != "policy" else kind
            self.each.append(Teacher(role, entry, route, servers))
        self.served = {x.role: x.servers for x in self.each if x.servers}
        self.compared = [] if self._is_online and config.teacher.loss == "sampled" else [x.role for x in self.each]
        if self.served and self.compared:
            raise UserError("A server doesn't send its whole vocabulary's logprobs. Set teacher.loss=sampled.")
        if not config.teacher.hint and any(x.role == "policy" for x in self.each):
            raise UserError("teacher.name=policy knows nothing that the policy doesn't. Give it a teacher.hint.")
        claimed = [source for x in self.each for source in x.sources or [""]]
        for source in sorted({x for x in claimed if claimed.count(x) > 1}):
            rows = f"the rows from {source!r}" if source else "the same rows"
            raise UserError(f"teacher.name: two entries teach {rows}. Give each its own, as SOURCE=ENTRY.")

    def added_to(self, method: Method, encoder: Callable[[], PromptEncoder]) -> Method:
        config, hint = self._config, self._config.teacher.hint
        return on_policy_distill(
            method,
            objective=objective_of(config),
            reduce=reduction_of(config),
            teachers=[x.role for x in self.each],
            choose=self._choose,
            add_hint=(lambda examples, row: with_hint(examples, row, hint, encoder())) if hint else None,
            loss_type=config.teacher.loss,
            weight=config.teacher.weight,
            temperature=config.rollout.temperature,
        )

    def check(self, dataset: Dataset, sampling: SamplingParams) -> None:
        """Checks the teachers against the training rows and the sampling settings."""
        if not (self._is_online and self.each):
            return
        self.check_hint(dataset)
        if any(x.sources for x in self.each):
            chosen = {self._choose(dataset.rows[id]) for id in np.unique(dataset.ids)}
            for idle in (x for number, x in enumerate(self.each) if x.sources and number not in chosen):
                known = ", ".join(sorted(dataset.data_sources)) or "none"
                raise UserError(f"teacher.name: no row has the data_source {idle.route!r}. The rows have: {known}.")
        if self.served and (sampling.temperature != 1 or sampling.truncates or sampling.logits_processor):
            raise UserError(
                "A teacher on a server scores at temperature 1 over its whole vocabulary, so the policy has to sample "
                "that way. Unset rollout.temperature, top_k, top_p, min_p and logits_processor, or load the teacher."
            )
        samplers = {base_url(url, "rollout.urls") for url in split_list(self._config.rollout.urls)}
        for url in sorted(samplers.intersection(url for x in self.served.values() for url in x.urls)):
            raise UserError(f"teacher.name: {url} is also in rollout.urls, so it would hold the policy's weights.")

    def check_hint(self, dataset: Dataset) -> None:
        for name in sorted({*template_fields(self._config.teacher.hint)} - {*dataset.columns}):
            raise UserError(f"teacher.hint names `{name}`, and the columns of {dataset.name} are {dataset.columns}.")

    def fingerprints(self, tokenizer: Any) -> dict[str, str]:
        """Records who teaches which rows. A server must have `tokenizer`, and its address may change on a resume."""
        found = [(sorted(x.sources), x.servers.check(tokenizer) if x.servers else x.role) for x in self.each]
        return {"the entries of teacher.name": fingerprint.of_data(found)} if self._is_online and found else {}

    def pinned(self, pins: Mapping[str, str]) -> str:
        return ",".join(f"{x.route}=" * bool(x.route) + pins.get(x.entry, x.entry) for x in self.each)

    def _choose(self, row: Row) -> int:
        for source in (*row.data_sources, ""):
            if source in self._numbers:
                return self._numbers[source]
        raise UserError(f"{row.where}: no entry of teacher.name has the row's data_source. Add one with no SOURCE=.")

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {source: number for number, x in enumerate(self.each) for source in x.sources or [""]}


def served_logprobs(servers: TeacherServers, examples: Sequence[Example]) -> Logprobs:
    sequences = [x.sequences() for x in examples]
    found = iter(servers.logprobs([x.tokens[: x.targets_at[-1] + 1].tolist() for own in sequences for x in own]))
    return [np.concatenate([np.array(next(found), np.float32)[x.targets_at - 1] for x in own]) for own in sequences]
