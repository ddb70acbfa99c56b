"""What has to hold whatever the method, and whether all weights are trained or an adapter."""

import dataclasses
import functools
import shutil

import numpy as np
import pytest

from jaxrl_llm import cli, fit
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.methods.method import Context
from jaxrl_llm.run.checkpoints.checkpointer import Progress
from jaxrl_llm.run.parts.build import Given, Parts
from jaxrl_llm.run.parts.models import load_models
from tests import matrix, offline, tiny

VARIANTS = {"full": {}, "lora": offline.LORA, "qlora": offline.LORA | {"lora__base_bits": 4}}
CASES = [
    (method, variant)
    for method in [*offline.METHODS, "grpo", "ppo", "online_dpo"]
    for variant in VARIANTS
    if (method, variant) != ("grpo", "full")  # tests/run and test_faults.py
]
SGD = {"optimizer__name": "sgd", "optimizer__learning_rate": 0.1, "optimizer__clip_norm": 0.0}


@dataclasses.dataclass
class Case:
    method: str
    make_config: functools.partial

    def fit(self, workdir, **changes):
        rows = offline.rows(self.method)  # step 3 ends an epoch
        return fit(self.make_config(workdir, **changes), train_data=rows, eval_data=rows[:5])


@pytest.fixture(params=matrix.cases(CASES, narrow=[("dpo", "lora")]), ids="-".join)
def case(request, model_folder, other_model):
    method, variant = request.param
    options = VARIANTS[variant] | ({"loss__beta": 0.1} if method == "grpo" else {})
    if method == "ppo":
        options |= {"loss__beta": 0.1, "loss__kl_target": 0.01, "loss__kl_horizon": 32, "batch__minibatches": 2}
        options |= {"critic__learning_rate": 0.01}
    return Case(method, functools.partial(offline.config, method, model_folder, teacher=other_model, **options))


def test_updates_do_not_depend_on_micro_batches_or_the_mesh(case, tmp_path):
    """One row holds the whole step, or hardly more than one prompt with its replies."""
    common = SGD | {"batch__size": 8, "data__max_prompt_tokens": 40}
    start = case.fit(tmp_path / "start", steps=0, batch__micro_tokens=512, mesh__data=-1, **common)
    whole = case.fit(tmp_path / "whole", batch__micro_tokens=512, mesh__data=-1, **common)
    split = case.fit(tmp_path / "split", batch__micro_tokens=64, mesh__fsdp=2, mesh__tensor=2, **common)

    def change(result):
        folder = "adapter" if (result.export / "adapter").exists() else ""
        before, after = tiny.tensors(start.export / folder), tiny.tensors(result.export / folder)
        return {"all": np.concatenate([(after[name] - before[name]).ravel() for name in before])}

    assert np.abs(change(whole)["all"]).max() > 1e-4 and tiny.relative_error(change(split), change(whole)) < 1e-3
    for ours, expected in zip(tiny.untimed(split.metrics), tiny.untimed(whole.metrics), strict=True):
        # Where policy and reference are equal, rounding decides which side of a tie a reply is on.
        ties = [name for name in expected if name.endswith("accuracy") and case.method in ("dpo", "kto", "online_dpo")]
        assert ours | dict.fromkeys(ties, 0) == pytest.approx(expected | dict.fromkeys(ties, 0), rel=1e-3, abs=2e-5)


def test_a_resume_and_a_fork_are_the_same_run(case, tmp_path):
    saving = {"steps": 7, "checkpoint__keep_every": 3, "eval__every": 3}
    alone = case.fit(tmp_path / "alone", **saving)
    shutil.copytree(alone.workdir, tmp_path / "resumed")
    for step in (6, 7):
        shutil.rmtree(tmp_path / "resumed" / "checkpoints" / str(step))
    resumed = case.fit(tmp_path / "resumed", **saving)
    assert resumed.steps_trained == 4 and tiny.same_weights(resumed.export, alone.export)
    assert case.method != "ppo" or tiny.same_weights(resumed.workdir / "critic", alone.workdir / "critic")
    assert tiny.untimed(resumed.metrics) == tiny.untimed(alone.metrics)
    assert cli.main(["export", str(alone.workdir), str(tmp_path / "exported")]) == 0
    assert tiny.relative_error(tiny.tensors(tmp_path / "exported"), tiny.tensors(alone.export)) < 1e-6
    fork = case.fit(tmp_path / "fork", checkpoint__fork=f"{alone.workdir}/3", **saving)
    assert tiny.same_weights(fork.export, alone.export)


def test_extreme_values_give_a_finite_gradient_and_others_none(case, tmp_path):
    if case.method in ("grpo", "ppo", "online_dpo"):
        pytest.skip("its loss and its skipped steps are those of tests/run")
    parts = Parts(resolve(case.make_config(tmp_path)), Given(train_data=offline.rows(case.method)))
    models = load_models(parts, Progress())

    def metrics(norm_times):
        """The final norm scales every logit. Most of each micro-batch is padding."""
        model = models.states["policy"].model
        model.params["norm.weight"] *= norm_times
        examples = parts.method.prepare(parts.data.take(0)[0], Context(models.logprobs))
        return parts.grad_fns["policy"](model, examples, **models.teacher)[1]

    found = metrics(200.0)
    assert np.isfinite(list(found.values())).all()
    assert found["grad_norm"] > 0 or case.method == "kto"  # whose sigmoid is flat this far out
    assert np.isnan(metrics(np.nan)["grad_norm"])
