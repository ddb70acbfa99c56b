"""The same classes, rewards and completions in TRL's GRPOTrainer and here."""

import copy
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

from tests.envs.scripted import END, START, Scripted, tokenizer
from tests.envs.test_trl_classes import scores


class Shop:
    def reset(self, **row):
        self.row, self.basket = copy.deepcopy(row), []
        return row["hint"]

    def buy(self, item: str, count: int = 1) -> str:
        """Put something in the basket.

        Args:
            item: Its name.
            count: How many.

        Returns:
            What the basket holds.
        """
        if item == "moon":
            raise ValueError("sold out")
        self.basket += [item] * count
        return ", ".join(self.basket)

    async def ask(self, item: str) -> int:
        """Ask for a price.

        Args:
            item: Its name.
        """
        return len(item) + self.row["tax"]

    def close(self):
        """Close the basket."""
        self.basket.append("lid")
        return "closed"

    @property
    def bill(self):
        return self._price()

    def _price(self):
        return sum(map(len, self.basket)) + self.row["tax"]


class Market(Shop):
    async def get_reward(self):
        return self.bill / 4


def greet(name: str):
    """Greet someone.

    Args:
        name: Whom.
    """
    return f"Hello, {name}."


def called(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


REPLIES = [
    called("buy", '{"item": "egg", "count": 2}'),
    called("ask", '{"item": "milk"}'),
    called("close", "{}"),
    called("buy", '{"item": "moon"}'),
    "That is all.",
]
ROWS = [
    {"prompt": [{"role": "user", "content": "Shop."}], "hint": " Eggs.", "tax": 1, "environment": "shop"},
    {"prompt": [{"role": "system", "content": "Shop."}], "hint": "\nMilk.", "tax": 20, "environment": "market"},
    {"prompt": [{"role": "user", "content": "Go."}], "hint": None, "tax": 300, "environment": "market"},
]


@pytest.mark.parametrize("factory", [Shop, Market, {"shop": Shop, "market": lambda: Market()}], ids=["a", "b", "dict"])
def test_prompts_observations_and_rewards_equal_trls(factory, tmp_path):
    template = (Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja").read_text()
    tokens, seen, contexts, rewards = tokenizer(template, (END, START)), [], [], []

    def reward(completions, environments, **_):
        results = [[x["content"] for x in completion if x["role"] == "tool"] for completion in completions]
        states = [(env.row, env.basket, env.bill, isinstance(env, Market)) for env in environments]
        seen.append(copy.deepcopy((results, states)))
        return [env.bill for env in environments]

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            contexts.append(copy.deepcopy(prompt_ids))
            ids = tokens.encode(REPLIES[len(contexts) - 1] + END, add_special_tokens=False)
            return [list(ids) for _ in prompt_ids], None, None

        def _calculate_rewards(self, *args):
            rewards.append(super()._calculate_rewards(*args))
            return rewards[-1]

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": len(tokens)}
    config = transformers.Qwen2Config(num_attention_heads=1, num_key_value_heads=1, **sizes)
    options = {"num_generations": 2, "per_device_train_batch_size": 6, "max_completion_length": 2000}
    trainer = Trainer(
        model=transformers.Qwen2ForCausalLM(config),
        processing_class=copy.deepcopy(tokens),
        reward_funcs=reward,
        tools=[greet],
        environment_factory=factory,
        args=trl.GRPOConfig(output_dir=str(tmp_path), use_cpu=True, bf16=False, report_to="none", **options),
        train_dataset=datasets.Dataset.from_list(ROWS),
    )
    trainer.model.train()
    trainer._generate_and_score_completions([copy.deepcopy(row) for row in ROWS for _ in range(2)])

    table = Scripted(factory, [greet], tokens, concurrency=1)
    table.envs.max_prompt_tokens = 4000
    played = table.run_all(REPLIES, ROWS, samples=2)
    assert scores(table, played, reward) == torch.nansum(rewards[0], 1).tolist()
    theirs, ours = seen
    assert ours == theirs
    for turn in range(4):  # the last context has an error, which the model is shown in our words
        assert [x.prompt_ids for x in table.requests if x.key.turn == turn] == contexts[turn]
