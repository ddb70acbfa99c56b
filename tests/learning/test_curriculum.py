"""What the curriculum saves, on a task where four prompts of five are trivial or hopeless."""

import numpy as np
import pytest

from jaxrl_llm import fit
from tests import tiny

STEPS = 300  # without the curriculum, which gets two thirds of them
LETTERS = list("abcdefghijklmnopqrstuvwxyz")


def rows(count, kinds, seed):
    """After two letters that don't matter, `c` asks for the digit again, `n` for the next, and `x` for a secret."""
    random = np.random.default_rng(seed)

    def row(kind):
        digit, secret = random.integers(10), random.integers(1000, 10000)
        answer = {"c": digit, "n": (digit + 1) % 10, "x": secret}[kind]
        return {"prompt": f"{''.join(random.choice(LETTERS, 2))} {kind}{digit}", "answer": str(answer)}

    return [row(kinds[n % len(kinds)]) for n in range(count)]


def is_right(completions, answer):
    return [float(x == y) for x, y in zip(completions, answer, strict=True)]


@pytest.fixture(scope="module")
def start(model_folder, tmp_path_factory):
    """It has learnt to copy, and else guesses a digit."""
    random = np.random.default_rng(0)
    shown = [
        x | {"completion": x["answer"] if " c" in x["prompt"] else str(random.integers(10))}
        for x in rows(9600, "cnx", 0)
    ]
    options = {"steps": 300, "batch__size": 32, "batch__micro_tokens": 256, "optimizer__learning_rate": 5e-3}
    config = tiny.config(model_folder, tmp_path_factory.mktemp("start"), "sft", mesh__data=-1, **options)
    return fit(config, train_data=shown).export


def curve(start, folder, seed, steps, curriculum):
    """By step, the share of held-out prompts of the kind that can be learnt which are answered rightly."""
    options = {"seed": seed, "steps": steps, "rollout__curriculum": curriculum, "batch__size": 5, "mesh__data": -1}
    options |= {"rollout__group_size": 16, "rollout__max_new_tokens": 1, "eval__every": 25, "log__rollout_groups": 0}
    config = tiny.config(start, folder, optimizer__learning_rate=3e-4, **options)
    result = fit(config, rewards=is_right, train_data=rows(200, "ccxxn", 1 + seed), eval_data=rows(200, "n", 100))
    return {line["step"]: line["eval/reward"] for line in result.metrics if "eval/reward" in line}


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(3))
def test_the_curriculum_reaches_the_same_score_with_two_thirds_of_the_rollouts(start, tmp_path, seed):
    plain = curve(start, tmp_path / "plain", seed, STEPS, 0)
    ours = curve(start, tmp_path / "curriculum", seed, STEPS * 2 // 3, 16)
    print(f"\nwithout: {plain}\nwith: {ours}")
    assert ours[STEPS * 2 // 3] >= plain[STEPS] > plain[0] + 0.2
