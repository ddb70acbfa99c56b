"""Episodes whose completions are written in the test, with a byte-level tokenizer that has ChatML's tokens."""

import asyncio
import functools

import tokenizers
import transformers

from jaxrl_llm.data.chat.dialogue import Dialogue
from jaxrl_llm.data.chat.prompts import Prompt, PromptEncoder
from jaxrl_llm.data.formats.layouts import Layout
from jaxrl_llm.data.formats.rows import make_row
from jaxrl_llm.envs.interface import EnvConfig
from jaxrl_llm.envs.registry import EnvRegistry
from jaxrl_llm.rollouts.environments import Environments
from jaxrl_llm.rollouts.runner import EpisodeRunner
from jaxrl_llm.sampling.jax.inbox import Inbox
from jaxrl_llm.sampling.sampler import Completion, SamplingParams, run_agents

START, END = "<|im_start|>", "<|im_end|>"
# As Qwen3's does, it leaves out the reasoning of earlier turns.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def tokenizer(template=CHATML, special=(END, START)):
    """The first special token ends a turn."""
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    vocab = {token: n for n, token in enumerate([*sorted(bytes_.alphabet()), "su", "sun"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("s", "u"), ("su", "n")]))
    core.pre_tokenizer, core.decoder = bytes_(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(special))
    core.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="", eos_token=special[0], chat_template=template
    )


def call(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


class Scripted:
    def __init__(
        self, env=(), tools=(), tokens=None, arguments=None, parser=None, max_new_tokens=2000, stops=(), **limits
    ):
        self.tokenizer = tokens or tokenizer()
        stops = stops or (self.tokenizer.eos_token_id,)
        self._encode = PromptEncoder(self.tokenizer, len(self.tokenizer), stops, parser)
        registry = EnvRegistry(env if isinstance(env, list | tuple | dict) else [env], tools, arguments)
        self.envs = Environments(Dialogue(self._encode), EnvConfig(**limits), 500, registry=registry)
        self._sampling = functools.partial(SamplingParams, max_new_tokens=max_new_tokens, stop_ids=stops)
        self.requests = []

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, ids):
        return self.tokenizer.decode(ids)

    def run(self, *completions, **row):
        return self.run_all(completions, [row])[0]

    def run_all(self, completions, rows=({},), samples=1, by_inbox=False):
        """Every episode gives the same completions. One that is text ends with the stop token; ids are as they are."""
        rows = [
            self.envs.prepare(Layout().read(make_row, n, f"row {n}", {"prompt": "Go."} | x)) for n, x in enumerate(rows)
        ]
        prompts = [Prompt(row, self._encode(row), row.id) for row in rows]
        runner = EpisodeRunner(self._sampling(samples=samples), 0, 0, self.tokenizer, [], [], True, self.envs)
        agents, concurrency = runner.agents(prompts), self.envs.config.concurrency

        async def generate(request):
            self.requests.append(request)
            given = completions[request.key.turn]
            ids = [*self.ids(given), self.tokenizer.eos_token_id] if isinstance(given, str) else given
            ids = ids[: request.max_tokens]
            reason = "stop" if runner.sampling.stop_at(ids, len(ids) - 1) else "length"
            return [Completion(ids, [-1.0] * len(ids), [request.key.turn] * len(ids), reason)]

        async def through_inbox():
            inbox = Inbox(agents, concurrency, asyncio.get_running_loop(), in_rounds=False)
            while requests := await inbox.take(wait=True):
                for number, request in (x for x in requests if x[1]):
                    inbox.answer(number, await generate(request))
            return inbox.results()

        bound = [functools.partial(agent, generate) for agent in agents]
        return runner.episodes(prompts, asyncio.run(through_inbox() if by_inbox else run_agents(bound, concurrency)))


def observations(episode):
    return [
        x["content"] for x in episode.transcript["messages"] + episode.transcript["unseen"] if x["role"] != "assistant"
    ]
