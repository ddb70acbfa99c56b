"""What the curriculum saves a tiny model, on a task where four prompts of five are trivial or hopeless."""

import jax
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from tests import tiny

STEPS, RATE = 240, 1e-3  # without the curriculum, which gets two thirds of them
LETTERS = list("abcdefghijklmnopqrtvwxyz")


def rows(count, kinds, seed):
    """After two letters that don't matter, `c` asks for the digit again, `n` for the next, and `x` for a secret."""
    random = np.random.default_rng(seed)

    def row(kind, digit):
        answer = {"c": digit, "n": (digit + 1) % 10, "x": random.integers(1000, 10000)}[kind]
        return {"prompt": f"{''.join(random.choice(LETTERS, 2))}{kind}{digit}", "answer": str(answer)}

    return [row(kinds[n % len(kinds)], n // len(kinds) % 10) for n in range(count)]


def is_right(completions, answer):
    return [float(x == y) for x, y in zip(completions, answer, strict=True)]


def loss(outputs, batch, counts):
    values, _ = jrl.losses.grpo_loss(batch.loss_inputs(outputs))
    return batch.reduce(values, counts), {}


GRAD_FN = jrl.make_grad_fn(loss, micro_tokens=128)


def pretrained(folder):
    """It has learnt to copy, and else guesses a digit. An advantage of 1 makes the loss SFT's."""
    (model, tokenizer), random = jrl.load_model(folder, tiny.mesh(), remat="none"), np.random.default_rng(0)
    state = jrl.TrainState.create(model, optax.adam(optax.cosine_decay_schedule(5e-3, 300)))
    for step in range(300):
        texts = [
            x["prompt"] + (x["answer"] if x["prompt"][2] == "c" else str(random.integers(10)))
            for x in rows(30, "cnx", step)
        ]
        examples = [jrl.Example(ids, np.arange(6) == 5) for ids in tokenizer(texts)["input_ids"]]
        state = state.apply_gradients(
            GRAD_FN(state.model, jrl.with_values(examples, advantages=1, sampler_logprobs=0))[0]
        )
    return state.model, tokenizer, jrl.JaxSampler(state.model)


def curve(start, seed, steps, curriculum):
    """By step, the share of held-out prompts that are answered rightly. It is 0.6 at most."""
    model, tokenizer, sampler = start
    state = jrl.TrainState.create(model.with_params(jax.tree.map(jax.numpy.copy, model.params)), optax.adam(RATE))
    prompts, scores = jrl.load_prompts(rows(150, "ccxxn", 1000 + seed), tokenizer, seed=seed), {}
    options = {"batch_size": 5, "group_size": 16, "max_new_tokens": 1, "seed": seed, "curriculum": curriculum}
    with jrl.Rollouts(sampler, prompts, rewards=is_right, **options) as rollouts:
        evaluate = rollouts.evaluator(jrl.load_prompts(rows(250, "ccxxn", 2000), tokenizer, shuffle=False))
        for step in range(steps + 1):
            if step % 40 == 0:
                scores[step] = evaluate(state.model, version=step)["eval/reward"]
            groups = rollouts.next(state.model, version=step)
            advantages = jrl.losses.group_advantages(np.array([[x.reward for x in group] for group in groups]))
            state = state.apply_gradients(GRAD_FN(state.model, jrl.to_examples(groups, advantages=advantages))[0])
    return scores


@pytest.mark.wide
def test_the_curriculum_reaches_the_same_score_with_two_thirds_of_the_rollouts(model_folder):
    start, fewer = pretrained(model_folder), STEPS * 2 // 3
    curves = [(curve(start, seed, STEPS, 0), curve(start, seed, fewer, 16)) for seed in range(3)]
    print("", *(f"without: {plain}\nwith: {ours}" for plain, ours in curves), sep="\n")
    before, plain, ours = np.mean([(plain[0], plain[STEPS], ours[fewer]) for plain, ours in curves], axis=0)
    assert ours >= plain > before + 0.05
