"""On-policy distillation against TRL's DistillationTrainer, on the completions that TRL sampled."""

import datasets
import numpy as np
import pytest
import trl

from jaxrl_llm import Context, losses, make_grad_fn
from jaxrl_llm.methods.advantages import ESTIMATORS
from jaxrl_llm.methods.method import Reduction
from jaxrl_llm.methods.on_policy_distill import on_policy_distill
from jaxrl_llm.methods.policy_gradient import policy_gradient
from jaxrl_llm.models.hf.names import hf_names
from tests import tiny
from tests.peers import reference
from tests.peers.test_trl import make_episode


@pytest.mark.wide
@pytest.mark.parametrize("loss_type", ["reverse_kl", "forward_kl"])
def test_loss_and_gradient(loss_type, model_folder, other_model, tmp_path):
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    options |= {"beta": float(loss_type == "reverse_kl"), "temperature": 0.8, "max_completion_length": 8}
    rows = [{"prompt": prompt} for prompt in ("a", "b c", "d e f", "1 2 3 4") * 2]
    trainer = trl.DistillationTrainer(
        model=reference.load(model_folder),
        teacher_model=reference.load(other_model),
        args=trl.DistillationConfig(output_dir=str(tmp_path), per_device_train_batch_size=8, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    trainer.model.train()
    batch = trainer._generate_and_score_completions(rows)
    (expected := trainer.compute_loss(trainer.model, batch)).backward()

    def ids(n, part):
        return batch[f"{part}_ids"][n][batch[f"{part}_mask"][n] > 0].tolist()

    common = {"objective": losses.Objective(advantage="none"), "reduce": Reduction()}
    policy = policy_gradient(estimator=ESTIMATORS["none"], **common)
    method = on_policy_distill(policy, loss_type=loss_type, temperature=0.8, **common)
    groups = [[make_episode(n, None, ids(n, "prompt"), ids(n, "completion"))] for n in range(len(rows))]
    grad_fn, model = make_grad_fn(method.loss, micro_tokens=32, outputs=method.outputs), tiny.load(model_folder)
    grads, metrics = grad_fn(model, method.prepare(groups, Context(None)), teacher=tiny.load(other_model))
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5) and metrics["loss"] > 0.1
    for name, gradient in grads.items():
        theirs = np.stack([trainer.model.get_parameter(x).grad for x in hf_names(name, model.spec.arch).flat])
        assert tiny.relative_error({name: gradient}, {name: theirs.reshape(gradient.shape)}) < 1e-3
