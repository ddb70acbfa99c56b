"""From prompts to agents, and from what those sampled to scored episodes."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl_llm.data.chat.dialogue import with_opening
from jaxrl_llm.data.chat.prompts import Prompt
from jaxrl_llm.parallel import hosts
from jaxrl_llm.rewards.interface import RewardInput, Score, Scores
from jaxrl_llm.rewards.scoring import Reward, Scoring
from jaxrl_llm.rewards.totals import total_by_token, totals
from jaxrl_llm.rollouts.episodes import Episode, Trajectory
from jaxrl_llm.rollouts.harness import Agents, Harness
from jaxrl_llm.rollouts.text import TAIL_TOKENS, TextDecoder
from jaxrl_llm.sampling.sampler import DrawKey, SamplingParams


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
    harness: Harness = dataclasses.field(default_factory=Harness)

    def agents(self, prompts: Sequence[Prompt]) -> Agents:
        keys = [DrawKey(self.seed, self.stream, prompt.cursor) for prompt in prompts]
        return self.harness.agents(prompts, keys, self.sampling)

    def episodes(
        self, prompts: Sequence[Prompt], results: Iterable[Sequence[Sequence[Any]]], first: int = 0
    ) -> list[Episode]:
        """Decodes the agents' `results`, which from another host are plain lists. Groups are numbered from `first`."""
        trajectories, size = [Trajectory(*fields) for result in results for fields in result], self.sampling.samples
        own = [prompts[n // size] for n in range(len(trajectories))]
        bare = {n: (x.ids, own[n].continued) for n, x in enumerate(trajectories) if not x.transcript}
        texts = dict(zip(bare, self._decoder.texts([*bare.values()]), strict=True))
        return [self._episode(own[n], first + n // size, x, texts.get(n, "")) for n, x in enumerate(trajectories)]

    def scoring(self) -> Scoring:
        """A new batch's scoring, by the rewards that only the leader runs."""
        return Scoring([reward for reward in self.rewards if not reward.uses_devices], self.columns)

    def reward_inputs(self, episodes: Sequence[Episode], first: int = 0) -> dict[int, RewardInput]:
        """Keyed by each episode's place in its batch, which begins at `first`."""
        opened_thought = functools.cache(self._decoder.opened_thought)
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
                is_thinking=bool(opened_thought(_before_the_last_turn(episode))),
                max_tokens=self.harness.room(self.sampling, len(episode.prompt_ids)),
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
        """Sets the episodes' scores and total rewards. From a checkpoint or another host, a score is a plain list."""
        weights, size = {reward.name: reward.weight for reward in self.rewards}, self.sampling.samples
        for episode, scores in zip(episodes, found, strict=True):
            episode.scores = {name: Score(*scores[name]) for name in weights}
            episode.token_rewards = total_by_token(episode.scores, weights)
        for group in (episodes[start : start + size] for start in range(0, len(episodes), size)):
            for episode, reward in zip(group, totals([episode.scores for episode in group], weights), strict=True):
                episode.reward = reward

    def _episode(self, prompt: Prompt, group: int, trajectory: Trajectory, text: str = "") -> Episode:
        row, transcript = prompt.row, trajectory.transcript
        if transcript and transcript["opening"]:
            row = dataclasses.replace(row, prompt=with_opening(row, transcript["opening"]))
        elif transcript and "request" in transcript:
            asked = json.loads(transcript["request"])
            columns = ({"tools": asked["tools"]} if asked["tools"] else {}) | row.columns
            row = dataclasses.replace(row, prompt=asked["prompt"], columns=columns)
        return Episode(
            row=row,
            group=group,
            prompt_ids=transcript["prompt_ids"] if transcript else prompt.ids,
            completion_ids=trajectory.ids,
            loss_mask=transcript["loss_mask"] if transcript else [1] * len(trajectory.ids),
            sampler_logprobs=trajectory.logprobs,
            policy_versions=trajectory.policy_versions,
            finish_reason=trajectory.finish_reason,
            text=transcript["messages"][-1]["content"] if transcript else text,
            temperature=self.sampling.temperature,
            kept=trajectory.kept,
            experts=trajectory.experts,
            top=trajectory.top,
            logits_processor=self.sampling.logits_processor,
            transcript=transcript,
            branches=[self._episode(prompt, group, Trajectory(*fields)) for fields in trajectory.branches],
        )

    @functools.cached_property
    def _decoder(self) -> TextDecoder:
        return TextDecoder(self.tokenizer)

    def _as_seen(self, episode: Episode) -> tuple[str, str]:
        """The prompt and the whole sequence, with their special tokens."""
        decode = self.tokenizer.decode
        return decode(episode.prompt_ids), decode(episode.prompt_ids + episode.completion_ids)


def _before_the_last_turn(episode: Episode) -> tuple[int, ...]:
    """The ids just before it, since a template may open a thought only in the prompt, or only after a tool's result."""
    ends = episode.transcript["turn_ends"][:-1] if episode.transcript else []
    start = episode.loss_mask.index(1, ends[-1] + 1) if ends else 0
    before = episode.prompt_ids[-TAIL_TOKENS:] + episode.completion_ids[max(0, start - TAIL_TOKENS) : start]
    return tuple(before[-TAIL_TOKENS:])
