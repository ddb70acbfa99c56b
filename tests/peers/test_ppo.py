"""PPO and online DPO on episodes of several turns, written out in torch a token at a time."""

import pytest
import torch
import transformers

from jaxrl_llm import fit
from tests import episodes, tiny
from tests.peers import reference

SGD = reference.ONE_SGD_STEP | {"rollout__temperature": 0.7, "mesh__tensor": 2, "batch__micro_tokens": 128}


def sampled(episode, values):
    return values[torch.tensor(episode["loss_mask"]).bool()]


def logprobs(model, episode):
    return sampled(episode, reference.logprobs_and_entropy(model, episode, 0.7)[0])


def values(critic, episode):
    hidden = critic.model(torch.tensor([episode["prompt_ids"] + episode["completion_ids"]])).last_hidden_state
    return sampled(episode, critic.score(hidden)[0, len(episode["prompt_ids"]) - 1 : -1, 0])


def token_rewards(episode):
    """A turn's reward is on the last token before its observation."""
    mask, turns = [*episode["loss_mask"], 0], iter(episode["turn_rewards"])
    return torch.tensor([0.0 if mask[n + 1] else next(turns) for n in range(len(mask) - 1) if mask[n]])


def load_critic(folder):
    critic, report = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return critic.eval()


def test_ppo_updates_both_networks_as_torch_does(model_folder, other_model, tmp_path):
    torch.manual_seed(0)
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(other_model, num_labels=1)
    torch.nn.init.normal_(judge.score.weight, std=0.1)
    for part in (judge, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "judge")
    changes = {"loss__type": "ppo", "loss__beta": 0.3, "reference__name": str(other_model), "critic__gamma": 0.9}
    changes |= {"critic__name": str(tmp_path / "judge"), "critic__learning_rate": 0.2, "critic__gae_lambda": 0.8}
    result = fit(episodes.config(model_folder, tmp_path / "run", **SGD | changes))
    episodes.assert_several_turns(saved := tiny.rollouts(result.workdir))

    policy, start, critic = reference.load(model_folder), reference.load(other_model), load_critic(tmp_path / "judge")
    own, predicted, advantages = [], [], []
    for episode in saved:
        own.append(logprobs(policy, episode))
        predicted.append(values(critic, episode))
        rewards = token_rewards(episode) - 0.3 * (own[-1] - logprobs(start, episode)).detach()
        later, advantage, backwards = 0.0, 0.0, []
        for reward, value in reversed(list(zip(rewards.tolist(), predicted[-1].tolist(), strict=True))):
            advantage, later = reward + 0.9 * later - value + 0.9 * 0.8 * advantage, value
            backwards.append(advantage)
        advantages += backwards[::-1]
    own, predicted, advantages = torch.cat(own), torch.cat(predicted), torch.tensor(advantages)
    (-own * (advantages - advantages.mean()) / (advantages.std() + 1e-4)).mean().backward()
    (value_loss := (predicted - (predicted.detach() + advantages)).square().mean() / 2).backward()

    reference.assert_sgd_step(policy, reference.load(result.export), 0.5)
    reference.assert_sgd_step(critic, load_critic(result.workdir / "critic"), 0.2)
    assert result.metrics[-1]["critic/loss"] == pytest.approx(value_loss.item(), rel=1e-4)


@pytest.mark.parametrize("loss_type", ["online_dpo", pytest.param("online_ipo", marks=pytest.mark.wide)])
def test_online_dpo_updates_as_torch_does(model_folder, other_model, tmp_path, loss_type):
    changes = {"loss__type": loss_type, "loss__beta": 0.05, "reference__name": str(other_model)}
    result = fit(episodes.config(model_folder, tmp_path, **SGD | changes))
    policy, start, saved = reference.load(model_folder), reference.load(other_model), tiny.rollouts(result.workdir)
    terms = []
    for group in (saved[n : n + 4] for n in range(0, 16, 4)):
        worst, *_, best = sorted(group, key=lambda episode: episode["reward"])
        chosen, rejected = (logprobs(policy, x) - logprobs(start, x).detach() for x in (best, worst))
        sigmoid = -torch.nn.functional.logsigmoid(0.05 * (chosen.sum() - rejected.sum()))
        terms.append(sigmoid if loss_type == "online_dpo" else (chosen.mean() - rejected.mean() - 10) ** 2)
    (loss := torch.stack(terms).mean()).backward()
    reference.assert_sgd_step(policy, reference.load(result.export), 0.5)
    assert result.metrics[-1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert result.metrics[-1]["rollout/logprob_gap"] < 1e-4
