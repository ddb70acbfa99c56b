"""Agents that talk HTTP to the real endpoint, whose completions are written in the test."""

import asyncio
import contextlib
import functools
import inspect
import json
import urllib.error
import urllib.request

from jaxrl_llm.background import event_loop
from jaxrl_llm.data.chat.prompts import Prompt, PromptEncoder
from jaxrl_llm.data.formats.rows import make_row
from jaxrl_llm.envs.interface import EnvConfig
from jaxrl_llm.rewards.of_episodes import agent_reward
from jaxrl_llm.rollouts.loading import open_harness
from jaxrl_llm.rollouts.runner import EpisodeRunner
from jaxrl_llm.sampling.sampler import Completion, SamplingParams, run_agents
from tests.envs.scripted import tokenizer

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def said(content, role="user"):
    return {"role": role, "content": content}


def post(client, body, path="/chat/completions", key=None):
    """The status, and the answer's text."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    request = urllib.request.Request(client.base_url + path, data, {"Authorization": f"Bearer {key or client.api_key}"})
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def ask(client, path="/chat/completions", **body):
    status, text = post(client, body, path)
    if status != 200:
        raise ValueError(text)
    return json.loads(text)


def chat(client, *messages, **options):
    return ask(client, messages=messages, **options)["choices"][0]["message"]


class Scripted:
    """`policy` gets a prompt's text. It returns text, which is spelt a byte a token and gets a stop token, or ids."""

    def __init__(
        self, policy=lambda text: "sun", tokens=None, max_prompt_tokens=2000, max_new_tokens=200, stops=(), **limits
    ):
        self.tokenizer, self._policy, self.requests = tokens or tokenizer(), policy, []
        self._stops = stops or (self.tokenizer.eos_token_id,)
        self._longest, self._new = max_prompt_tokens, max_new_tokens
        self._config = EnvConfig(**{"max_turns": 32, "max_failures": 1.0} | limits)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def spelt(self, text):
        """Unlike the tokenizer, which has a token for "sun"."""
        return [
            token for piece in text.replace("su", "s\0u").replace("un", "u\0n").split("\0") for token in self.ids(piece)
        ]

    def text(self, episode):
        return self.tokenizer.decode(episode.prompt_ids + episode.completion_ids)

    def sampled(self, episode):
        return self.tokenizer.decode(
            [x for x, mask in zip(episode.completion_ids, episode.loss_mask, strict=True) if mask]
        )

    def run(self, agent):
        """An error in the agent, such as a failed assertion, fails the test."""
        [episode] = self.run_all(agent)
        assert "error" not in episode.transcript, episode.transcript["error"]
        return episode

    def run_all(self, agent, rows=({},), samples=1):
        encode = PromptEncoder(self.tokenizer, len(self.tokenizer), self._stops)
        harness = open_harness(encode, [], agent=agent, config=self._config).limited(self._longest)
        rows = [make_row(n, f"row {n}", {"prompt": "Go."} | x) for n, x in enumerate(rows)]
        prompts = [Prompt(row, encode(row), row.id) for row in rows]
        sampling = SamplingParams(samples=samples, max_new_tokens=self._new, stop_ids=self._stops)
        runner = EpisodeRunner(sampling, 0, 0, self.tokenizer, [agent_reward()], [], True, harness)

        async def generate(request):
            self.requests.append(request)
            given = self._policy(self.tokenizer.decode(request.prompt_ids))
            given = await given if inspect.isawaitable(given) else given
            ids = ([*self.spelt(given), *self._stops] if isinstance(given, str) else given)[: request.max_tokens]
            ids = ids[: (end := harness.turn_sampling(sampling).of(request).stop_at(ids, 0)) or None]
            return [Completion(ids, [-x / 100 for x in ids], [0] * len(ids), "stop" if end else "length")]

        harness.open()
        with contextlib.closing(harness):
            playing = run_agents([functools.partial(x, generate) for x in runner.agents(prompts)], 0)
            results = asyncio.run_coroutine_threadsafe(playing, event_loop("episodes")).result(200)
        episodes = runner.episodes(prompts, results)
        runner.assign(episodes, runner.score(episodes, runner.scoring()))
        return episodes
