"""Each preset against TRL's own trainers, on off-policy batches that reach the clip ranges."""

import dataclasses

import datasets
import numpy as np
import pytest
import torch
import trl

from jaxrl_llm import fit, losses, make_grad_fn
from jaxrl_llm.methods.advantages import ESTIMATORS
from jaxrl_llm.methods.method import Context, Reduction
from jaxrl_llm.methods.policy_gradient import policy_gradient
from jaxrl_llm.models.hf.names import hf_names
from jaxrl_llm.rollouts.episodes import Episode
from tests import tiny
from tests.peers import reference
from tests.peers.test_trl_offline import RATE, STEPS, assert_same_steps, their_losses

GSPO = {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 3e-4, "epsilon_high": 4e-4}
KL = {"beta": 0.3}
CASES = {
    "grpo": ("grpo", {}, {}),
    "grpo with a KL": ("grpo", {"beta": 0.3}, KL),
    "a KL without the ratio": ("grpo", KL | {"kl_times_ratio": False}, KL | {"use_bias_correction_kl": False}),
    "grpo by sequence": ("grpo", {"reduction": "sequence"}, {"loss_type": "grpo"}),
    "grpo with entropy": ("grpo", {"entropy_bonus": 0.1}, {"entropy_coef": 0.1}),
    "dual clip": ("grpo", {"dual_clip": 1.5}, {"delta": 1.5}),
    "dapo": ("dapo", {}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr_grpo": ("dr_grpo", {}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": ("gspo", {}, GSPO),
    "cispo": ("cispo", {}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    **{
        mode: (
            "grpo",
            {"correction": mode, "correction_floor": 0.6, "correction_cap": 1.5, "beta": 0.3},
            KL
            | {f"vllm_importance_sampling_{k}": v for k, v in {"mode": mode, "clip_min": 0.6, "clip_max": 1.5}.items()},
        )
        for mode in ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
    },
    "rloo": ("rloo", {"reduction": "constant"}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_advantages_loss_and_gradient(case, model_folder, tmp_path):
    preset, changes, theirs = CASES[case]
    objective, is_rloo = dataclasses.replace(losses.PRESETS[preset], **changes), preset == "rloo"
    trainer_class, config_class = (trl.RLOOTrainer, trl.RLOOConfig) if is_rloo else (trl.GRPOTrainer, trl.GRPOConfig)
    options = {"num_generations": 4, "per_device_train_batch_size": 16, "max_completion_length": 8, "beta": 0.0}
    options |= {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "temperature": 0.8,
    }
    rows, rewards = [{"prompt": prompt} for prompt in ("a", "b c", "d e f", "1 2 3 4") for _ in range(4)], []

    def reward(completion_ids, **_):
        rewards[:] = [*tiny.checksum(completion_ids)[:-1], None]
        return rewards

    trainer = trainer_class(
        model=str(model_folder),
        reward_funcs=reward,
        args=config_class(output_dir=str(tmp_path), **options | theirs),
        train_dataset=datasets.Dataset.from_list(rows),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(rows)
    mask = batch["completion_mask"].bool()
    assert len(set(mask.sum(1).tolist())) > 1
    episodes = [
        {
            "prompt_ids": batch["prompt_ids"][n][batch["prompt_mask"][n] > 0].tolist(),
            "completion_ids": ids[mask[n]].tolist(),
        }
        for n, ids in enumerate(batch["completion_ids"])
    ]
    with torch.no_grad():
        now = [reference.logprobs_and_entropy(trainer.model, episode, 0.8)[0] for episode in episodes]
    now = torch.nn.utils.rnn.pad_sequence(now, batch_first=True)
    now = torch.nn.functional.pad(now, (0, mask.shape[1] - now.shape[1]))
    old, ref = now + torch.randn(2, *now.shape, generator=torch.Generator().manual_seed(0)) * (0.1 if is_rloo else 1.0)
    batch |= {"old_per_token_logps": old, "ref_per_token_logps": ref, "old_logps": (old * mask).sum(1)}
    sampled = old + 0.4 * torch.randn(now.shape, generator=torch.Generator().manual_seed(1))
    batch["sampling_per_token_logps"], trainer.use_vllm = sampled, objective.correction != "none"
    expected = trainer._compute_loss(trainer.model, batch)
    expected.backward()

    method = policy_gradient(
        objective=objective,
        estimator=ESTIMATORS[objective.advantage],
        reduce=Reduction(objective.reduction, 1 if is_rloo else 8),
        several_updates=True,
    )
    given = {name: [x[n][mask[n]].numpy() for n in range(16)] for name, x in {"policy": old, "reference": ref}.items()}
    ours = [make_episode(n // 4, rewards[n], **episode) for n, episode in enumerate(episodes)]
    for n, episode in enumerate(ours):
        episode.sampler_logprobs = sampled[n][mask[n]].tolist()
    examples = method.prepare([ours[n : n + 4] for n in range(0, 16, 4)], Context(lambda role, _: given[role]))
    np.testing.assert_allclose([episode.advantage for episode in ours], batch["advantages"], atol=1e-5)

    grads, metrics = make_grad_fn(method.loss, micro_tokens=32)(model := tiny.load(model_folder), examples)
    assert metrics["clip/high"] > 0 and metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    for name, gradient in grads.items():
        theirs = np.stack([trainer.model.get_parameter(x).grad for x in hf_names(name, model.spec.arch).flat])
        assert tiny.relative_error({name: gradient}, {name: theirs.reshape(gradient.shape)}) < 1e-3


def test_grpo_with_a_kl_takes_trls_steps_with_the_defaults_of_both(config, model_folder, tmp_path):
    """TRL is given the replies that we sampled, and does all the rest itself."""
    tiny.change(config, steps=STEPS, loss__beta=0.5)
    tiny.change(config, optimizer__name="sgd", optimizer__learning_rate=RATE, optimizer__clip_norm=0.0)
    result = fit(config)

    def replay(prompts, trainer):
        episodes = tiny.rollouts(result.workdir, trainer.state.global_step + 1)
        columns = {"prompt_ids": "prompt_ids", "completion_ids": "completion_ids", "logprobs": "sampler_logprobs"}
        return {theirs: [episode[ours] for episode in episodes] for theirs, ours in columns.items()}

    options = {"beta": 0.5, "num_generations": 4, "per_device_train_batch_size": 16}
    classes, rows = (trl.GRPOTrainer, trl.GRPOConfig), [{"prompt": "a"}] * 4 * STEPS
    given = {"reward_funcs": tiny.checksum, "rollout_func": replay}
    _, lines = their_losses(classes, str(model_folder), rows, tmp_path, options, **given)
    assert_same_steps(result.metrics, lines)
    assert result.metrics[-1]["kl"] > 1e-3


def make_episode(group, reward, prompt_ids, completion_ids):
    zeros = [0] * len(completion_ids)
    return Episode(
        row=None,
        group=group,
        reward=reward,
        prompt_ids=prompt_ids,
        completion_ids=completion_ids,
        loss_mask=[1] * len(zeros),
        sampler_logprobs=zeros,
        policy_versions=zeros,
        finish_reason="stop",
        text="",
        temperature=0.8,
    )


def test_gdpo_is_trls_normalize_then_sum(model_folder, tmp_path):
    scores = np.random.default_rng(0).normal(size=(3, 4, 4)) * np.array([1, 50, 0.1])[:, None, None]
    scores[0, 0], scores[1, 1, 2], scores[:, 2, 3], scores[2, 3] = 1, np.nan, np.nan, np.nan
    weights, rows = [1.0, 0.5, -2.0], [{"prompt": prompt} for prompt in "abcd" for _ in range(4)]
    options = {"num_generations": 4, "per_device_train_batch_size": 16, "max_completion_length": 2, "use_cpu": True}
    options |= {"bf16": False, "report_to": "none", "multi_objective_aggregation": "normalize_then_sum"}
    trainer = trl.GRPOTrainer(
        model=str(model_folder),
        reward_funcs=[lambda own=own, **_: [None if np.isnan(x) else x for x in own.ravel()] for own in scores],
        args=trl.GRPOConfig(output_dir=str(tmp_path), reward_weights=weights, **options),
        train_dataset=datasets.Dataset.from_list(rows),
    )
    trainer.model.train()
    expected = trainer._generate_and_score_completions(rows)["advantages"]
    np.testing.assert_allclose(losses.gdpo_advantages(scores, weights).ravel(), expected, atol=1e-5)
