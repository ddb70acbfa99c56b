"""What `check` shows of the rewards: their scores for the gold answers, and for a completion that the user types."""

import asyncio
import contextlib
import copy
import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from jaxrl_llm.background import event_loop
from jaxrl_llm.data.chat.prompts import Prompt, PromptEncoder
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.data.sources.dataset import Dataset
from jaxrl_llm.errors import UserError
from jaxrl_llm.rewards.choices import gold_letter
from jaxrl_llm.rewards.interface import RewardInput
from jaxrl_llm.rewards.scoring import Reward, Scoring
from jaxrl_llm.rollouts.environments import Environments
from jaxrl_llm.rollouts.episodes import Episode
from jaxrl_llm.rollouts.runner import EpisodeRunner
from jaxrl_llm.rollouts.user_agent import UserAgent
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.sampling.sampler import Completion, Request, wait_for

_GOLD_FORMS = ("{}", "#### {}", "\\boxed{{{}}}")  # since graders differ in where they look


def on_typed(training: EpisodeRunner, encode: PromptEncoder, prompt: Prompt, replies: Sequence[str]) -> Iterator[str]:
    """Training's own runner scores them, as a group of one. A failure is shown, and stops nothing."""
    rewards = [dataclasses.replace(x, max_failures=1.0) for x in training.rewards if not x.uses_devices]
    runner = dataclasses.replace(training, rewards=rewards, sampling=dataclasses.replace(training.sampling, samples=1))
    episode = _as_sampled(runner, encode, prompt, replies)
    runner.assign([episode], runner.score([episode], runner.scoring()))
    if transcript := episode.transcript:
        yield f"  The episode, whose ending is {transcript['ending']!r}:"
        yield from [f"    error: {transcript.get('error')}"] * ("error" in transcript)
        yield from [f"    reset: {transcript['opening']!r}"] * bool(transcript["opening"])
        yield from (f"    {x['role']}: {x['content']!r}" for x in transcript["messages"] + transcript["unseen"])
    cut = ", cut off by its limit" * (episode.finish_reason == "length")
    yield f"  The completion, of {len(episode.completion_ids)} tokens{cut}: {episode.text!r}"
    for reward in training.rewards:
        if not (score := episode.scores.get(reward.name)):
            yield f"  Reward {reward.name}: not run, since it needs weights"
            continue
        notes = [f"weight {reward.weight:g}"] + [f"failed by {score.failure}"] * bool(score.failure)
        notes += [f"it read {score.extracted!r}"] * (score.extracted is not None)
        yield f"  Reward {reward.name}: {_number(score.value)} ({', '.join(notes)})"
    partly = ", without what was not run" * (len(rewards) < len(training.rewards))
    blamed = "; in training, its group's lowest" * any(score.is_blamed for score in episode.scores.values())
    yield f"  Total reward: {_number(episode.reward)}{partly}{blamed}"


def _as_sampled(runner: EpisodeRunner, encode: PromptEncoder, prompt: Prompt, replies: Sequence[str]) -> Episode:
    tokenizer, stops = runner.tokenizer, runner.sampling.stop_ids
    typed = iter(replies)
    stop = [tokenizer.eos_token_id] if tokenizer.eos_token_id in stops else stops[:1]

    async def generate(request: Request) -> list[Completion]:
        ids = [*encode.following(prompt.row, tokenizer.decode(request.prompt_ids), next(typed, "")), *stop]
        end = runner.harness.turn_sampling(runner.sampling).of(request).stop_at(ids, 0)
        if not (ids := ids[: min(end or len(ids), request.max_tokens or runner.sampling.max_new_tokens)]):
            raise UserError("--completion is empty, and this run has no stop token.")
        return [Completion(ids, [0.0] * len(ids), [0] * len(ids), "stop" if len(ids) == end else "length")]

    if isinstance(runner.harness, Environments):
        envs = copy.copy(runner.harness)
        spec, envs.config = envs.for_row(prompt.row), dataclasses.replace(envs.config, max_failures=1.0)
        turns = min(len(replies), spec.max_turns or envs.config.max_turns)
        envs.for_row = lambda row: spec._replace(max_turns=turns)  # type: ignore[method-assign]
        runner = dataclasses.replace(runner, harness=envs)
    elif isinstance(runner.harness, UserAgent):
        config = dataclasses.replace(runner.harness.config, max_turns=len(replies), max_failures=1.0)
        runner = dataclasses.replace(runner, harness=dataclasses.replace(runner.harness, config=config))
    elif len(replies) > 1:
        raise UserError("Several --completion are the turns of an episode, but this run has no environment or agent.")
    [agent] = runner.agents([prompt])
    with contextlib.closing(runner.harness):
        runner.harness.open()
        result = wait_for(asyncio.run_coroutine_threadsafe(agent(generate), event_loop("episodes")))
    return runner.episodes([prompt], [result])[0]


def _number(value: float | None) -> str:
    return "no score" if value is None else str(round(value, 6))


def on_gold(parts: Parts, reward: Reward, dataset: Dataset, rows: Sequence[Row]) -> str:
    config, source, encode = parts.config, parts.source, parts.encoder
    if reward.uses_devices:
        return f"Reward {reward.name}: not run, since it needs weights"
    if not rows:
        return f"Reward {reward.name}: not run, since the rows have no gold answer"

    def as_reply(form: str, sample: RewardInput) -> RewardInput:
        gold = sample.gold[0] if isinstance(sample.gold, list) and sample.gold else sample.gold
        gold = gold_letter(sample.columns) or gold if reward.name == "multiple_choice" else gold
        text = "<think></think>" * (config.reward.after_think is True) + form.format(gold)
        prompt = source.tokenizer.decode(encode(rows[sample.group]))
        ids = source.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return dataclasses.replace(sample, text=text, ids=ids, decode=lambda: (prompt, prompt + text))

    def as_input(number: int, row: Row) -> RewardInput:
        fields = {name: getattr(row, name) for name in ("prompt", "columns", "data_sources", "where")}
        return RewardInput(text="", group=number, max_tokens=config.rollout.max_new_tokens, **fields)

    own = reward.route({number: as_input(number, row) for number, row in enumerate(rows)})
    results = []
    for form in _GOLD_FORMS if own else ():
        samples = {index: as_reply(form, sample) for index, sample in own.items()}
        scores = [x[reward.name] for x in Scoring([reward], dataset.columns).finish(samples)]
        values = [score.value for score in scores if score.value is not None]
        failed = sum(bool(score.failure) for score in scores)
        text = f"{statistics.fmean(values):.3f}" if values else "no score"
        text += f", {len(scores) - len(values) - failed} without one" * (len(scores) > len(values) + failed > 0)
        results.append(f"{text}{f', {failed} failed' * bool(failed)} as {form.format('ANSWER')}")
        if values and min(values) >= 1:
            break
    return f"Reward {reward.name} on {len(own)} gold answers: {'; '.join(results) or 'none is routed to it'}"
