"""From prompts to agents, and from what those sampled to scored episodes."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl_llm.data.chat.dialogue import with_opening
from jaxrl_llm.data.chat.prompts import Prompt
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rewards.interface import RewardInput, Score, Scores
from jaxrl_llm.rewards.notation import opens_thought
from jaxrl_llm.rewards.scoring import Reward, Scoring
from jaxrl_llm.rewards.totals import total_by_token, totals
from jaxrl_llm.rollouts.agents import EnvAgent, single_turn
from jaxrl_llm.rollouts.environments import Environments
from jaxrl_llm.rollouts.episodes import Episode, Trajectory
from jaxrl_llm.rollouts.monitor import EnvMonitor
from jaxrl_llm.rollouts.text import TextDecoder
from jaxrl_llm.sampling.sampler import Agent, DrawKey, SamplingParams


@dataclasses.dataclass(frozen=True)
class EpisodeRunner:
    """Training and evaluation each have one, with their own random stream."""

    sampling: SamplingParams
    seed: int
    stream: int
    tokenizer: Any
    rewards: Sequence[Reward]
    columns: Sequence[str]
    is_training: bool = False
    envs: Environments | None = None  # without them, an episode is one completion

    @property
    def turn_sampling(self) -> SamplingParams:
        """Of one request by its agents."""
        if not self.envs:
            return self.sampling
        longest = min(self.sampling.max_new_tokens, self.envs.config.turn_tokens or self.sampling.max_new_tokens)
        return dataclasses.replace(self.sampling, samples=1, max_new_tokens=longest, is_turn=True)

    def agents(self, prompts: Sequence[Prompt]) -> list[Agent[list[Trajectory]]]:
        """In the order of `prompts`: one for each group, or with environments one for each episode."""
        keys = [DrawKey(self.seed, self.stream, prompt.cursor) for prompt in prompts]
        if not self.envs:
            return [functools.partial(single_turn, prompt, key) for prompt, key in zip(prompts, keys, strict=True)]
        size, decode = self.sampling.samples, self._decoder.text
        monitor = EnvMonitor(self.envs, max(self.envs.batch_episodes * self.is_training, len(prompts) * size))
        return [
            EnvAgent(self.envs, monitor, self.sampling, decode, group, prompt, key._replace(sample=sample))
            for group, (prompt, key) in enumerate(zip(prompts, keys, strict=True))
            for sample in range(size)
        ]

    def episodes(
        self, prompts: Sequence[Prompt], results: Iterable[Sequence[Sequence[Any]]], first: int = 0
    ) -> list[Episode]:
        """`results` are the agents', perhaps as lists from another host. `first` is the number of the first group."""
        trajectories, size = [Trajectory(*fields) for result in results for fields in result], self.sampling.samples
        texts = {n: x.transcript["messages"][-1]["content"] for n, x in enumerate(trajectories) if x.transcript}
        rest = {n: (prompts[n // size], x.ids) for n, x in enumerate(trajectories) if n not in texts}
        texts.update(zip(rest, self._decoder.texts([*rest.values()]), strict=True))
        return [self._episode(prompts[n // size], first + n // size, x, texts[n]) for n, x in enumerate(trajectories)]

    def scoring(self) -> Scoring:
        """Of the rewards that the leader runs."""
        return Scoring([reward for reward in self.rewards if not reward.uses_devices], self.columns)

    def reward_inputs(self, episodes: Sequence[Episode], first: int = 0) -> dict[int, RewardInput]:
        """`first` is the place of the first of them in their batch."""
        is_thinking = functools.cache(lambda *ids: opens_thought(self.tokenizer.decode(list(ids))))
        return {
            index: RewardInput(
                prompt=episode.row.prompt,
                text=episode.text,
                messages=episode.messages,
                results=episode.results,
                transcript=episode.transcript,
                ids=episode.completion_ids,
                columns=episode.row.columns,
                data_sources=episode.row.data_sources,
                where=episode.row.where,
                group=index // self.sampling.samples,
                is_finished=episode.finish_reason != "length",
                is_training=self.is_training,
                is_thinking=is_thinking(*episode.prompt_ids[-16:]),
                max_tokens=self.sampling.max_new_tokens,
                decode=functools.partial(self._as_seen, episode),
            )
            for index, episode in enumerate(episodes, start=first)
        }

    def score(self, episodes: Sequence[Episode], scoring: Scoring) -> list[Scores]:
        inputs = self.reward_inputs(episodes)
        found = hosts.on_leader(lambda: scoring.finish(inputs))
        for reward in self.rewards:
            if reward.uses_devices:
                for scores, score in zip(found, reward.score_directly(inputs, self.columns), strict=True):
                    scores[reward.name] = score
        return found

    def assign(self, episodes: Sequence[Episode], found: Sequence[Mapping[str, Sequence[Any]]]) -> None:
        """`found` are their scores, perhaps as lists, from a checkpoint or from another host."""
        weights, size = {reward.name: reward.weight for reward in self.rewards}, self.sampling.samples
        for episode, scores in zip(episodes, found, strict=True):
            episode.scores = {name: Score(*scores[name]) for name in weights}
            episode.token_rewards = total_by_token(episode.scores, weights)
        for group in (episodes[start : start + size] for start in range(0, len(episodes), size)):
            for episode, reward in zip(group, totals([episode.scores for episode in group], weights), strict=True):
                episode.reward = reward

    def _episode(self, prompt: Prompt, group: int, trajectory: Trajectory, text: str) -> Episode:
        row, transcript = prompt.row, trajectory.transcript
        if transcript and transcript["opening"]:
            row = dataclasses.replace(row, prompt=with_opening(row, transcript["opening"]))
        return Episode(
            row=row,
            group=group,
            prompt_ids=transcript["prompt_ids"] if transcript else prompt.ids,
            completion_ids=trajectory.ids,
            loss_mask=transcript["loss_mask"] if transcript else [1] * len(trajectory.ids),
            sampler_logprobs=trajectory.logprobs,
            policy_versions=trajectory.policy_versions,
            finish_reason=trajectory.finish_reason,
            text=text,
            temperature=self.sampling.temperature,
            kept=trajectory.kept,
            logits_processor=self.sampling.logits_processor,
            transcript=transcript,
        )

    @functools.cached_property
    def _decoder(self) -> TextDecoder:
        return TextDecoder(self.tokenizer)

    def _as_seen(self, episode: Episode) -> tuple[str, str]:
        return self.tokenizer.decode(episode.prompt_ids), self.tokenizer.decode(
            episode.prompt_ids + episode.completion_ids
        )
