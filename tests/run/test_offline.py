"""Whole runs of the offline methods, and of LoRA. tests/runs has what holds for each of them."""

import gc
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import UserError, fit, losses, with_values
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.config.warnings import config_warnings
from jaxrl_llm.data.batch import Example
from jaxrl_llm.methods.kto import kto
from jaxrl_llm.methods.method import Context
from jaxrl_llm.run.model_source import ModelSource
from tests import offline, tiny

PAIRS = offline.rows("dpo")
DATA = {"train_data": PAIRS, "eval_data": PAIRS[:5]}


@pytest.fixture
def dpo(model_folder, tmp_path):
    return offline.config("dpo", model_folder, tmp_path / "run")


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    config = offline.config("dpo", model_folder, tmp_path_factory.mktemp("run"), steps=6, checkpoint__keep_every=3)
    return fit(config, **DATA)


def column(result, name):
    return [line[name] for line in result.metrics if name in line]


def test_dpo_starts_at_ln_2_and_learns(trained):
    assert [column(trained, name)[0] for name in ("loss", "eval/loss")] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert column(trained, "eval/accuracy")[-1] == 1 and column(trained, "eval/margin")[-1] > 0.1
    keys = "margin accuracy chosen_reward rejected_reward grad_norm time/step time/train time/data perf/mfu"
    assert set(keys.split()) <= trained.metrics[-1].keys()


def test_rows_with_nothing_to_learn_are_counted(dpo, caplog):
    useless = [{"prompt": "a", "chosen": x, "rejected": y} for x, y in (("b", "b"), ("", "b"), ("B", "C"))]
    rows = [*useless, {"prompt": "x" * 100, "chosen": "a", "rejected": "b"}, *PAIRS]
    tiny.change(dpo, data__max_dropped=0.5)
    tiny.change(dpo, steps=1, data__shuffle=False, loss__simpo_gamma=1.0)  # a key without use is only warned of
    result = fit(dpo, train_data=rows, eval_data=rows[:6])
    line = result.metrics[-1]
    assert (line["data/dropped_rows"], line["eval/dropped_rows"], line["skipped_steps"]) == (4, 4, 0)
    assert None not in line.values() and line["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert all(reason in caplog.text for reason in ("identical", "nothing to score", "as tokens", "max_prompt_tokens"))


@pytest.mark.parametrize(
    ("method", "changes", "arguments", "message"),
    [
        ("dpo", {}, {"eval_data": []}, "eval_data is empty"),
        ("dpo", {}, {"eval_data": [{"chosen": "a", "rejected": "a"}]}, "Every row of eval_data is dropped.*identical"),
        ("sft", {}, {"train_data": [{"text": ""}]}, "Every row of train_data is dropped.*nothing to score"),
        ("kto", {}, {"train_data": PAIRS}, r"train_data\[0\]: this method needs `completion` and `label`"),
        ("grpo", {}, {"train_data": [{"chosen": "a", "rejected": "b"}]}, "no `prompt`"),
        ("sft", {}, {"train_data": [{"text": "a" * 200}]}, "batch.micro_tokens is 128.*data.max_tokens"),
        ("dpo", {}, {"rewards": ["gsm8k"]}, "takes no rewards"),
        ("dpo", {"loss__type": "kto"}, {}, "belongs to method=kto"),
        ("dpo", {"loss__beta": 0.0}, {}, "without a gradient"),
        ("dpo", {"reference__name": "./absent"}, {}, "reference.name: .*absent"),
        ("dpo", {"lora__base_bits": 4}, {}, "needs a lora.rank"),
        ("dpo", {"lora__targets": "q_porj"}, {}, "lora.targets should be"),
        ("distill", {"teacher__name": ""}, {}, "teacher.name"),
        ("sft", {"data__template": "{a"}, {}, "data.template should be"),
        ("sft", {"rollout__backend": "vllm"}, {}, "samples nothing"),
        ("grpo", {"reference__cache": "cache"}, {}, "offline methods"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(model_folder, tmp_path, method, changes, arguments, message):
    config = offline.config(method, model_folder, tmp_path / "run", **changes)
    with pytest.raises(UserError, match=message):
        fit(config, **{"train_data": offline.rows(method)} | arguments)
    assert not (tmp_path / "run").exists()


def test_a_reference_needs_the_policys_tokenizer_and_a_reward_needs_a_head(dpo, config, other_model, tmp_path):
    folder, tokenizer = tiny.write_model(tmp_path / "model"), tiny.tokenizer()
    tokenizer.add_tokens(["moon"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(UserError, match="another tokenizer"):
        fit(tiny.change(dpo, reference__name=str(folder)), **DATA)
    with pytest.raises(UserError, match="not a reward model"):
        fit(tiny.change(config, reward__functions=str(other_model)))


@pytest.mark.wide
def test_a_cached_reference_is_loaded_only_for_what_the_cache_lacks(dpo, trained, other_model, tmp_path, monkeypatch):
    loads, load = [], ModelSource.load
    monkeypatch.setattr(ModelSource, "load", lambda saved: loads.append(saved) or load(saved))
    tiny.change(dpo, steps=6, reference__cache=str(tmp_path / "cache"))

    def run(name, rows=PAIRS, **changes):
        loads.clear()
        return fit(tiny.change(dpo, workdir=str(tmp_path / name), **changes), **DATA | {"train_data": rows})

    assert column(run("a"), "loss") == pytest.approx(column(trained, "loss"), abs=1e-5) and len(loads) == 1
    assert run("b", PAIRS[::-1], steps=1) and not loads
    for path in (tmp_path / "cache").glob("*/*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert column(run("damaged"), "loss") == pytest.approx([math.log(2)], abs=1e-5) and len(loads) == 1
    assert abs(column(run("c", reference__name=str(other_model)), "loss")[0] - math.log(2)) > 1e-2


@pytest.mark.wide
def test_a_checkpoint_is_a_reference_like_its_export(dpo, trained, tmp_path):
    def first_margin(name, reference):
        tiny.change(dpo, steps=0, workdir=str(tmp_path / name), reference__name=str(reference))
        return fit(dpo, **DATA).metrics[0]["eval/margin"]

    assert first_margin("a", f"{trained.workdir}/6") == pytest.approx(-trained.metrics[-1]["eval/margin"], abs=1e-5)
    with pytest.raises(UserError, match=r"reference\.name: there is no checkpoint.*3, 6"):
        first_margin("b", f"{trained.workdir}/4")
    with pytest.raises(UserError, match=r"Set reference\.name=.*/6 to keep it"):
        fit(tiny.change(dpo, reference__name="", checkpoint__fork=f"{tmp_path}/a/0"), **DATA)


@pytest.mark.parametrize(
    ("method", "changes", "expected"),
    [
        ("dpo", {"loss__type": "ipo", "loss__label_smoothing": 0.1}, ["loss.type=ipo ignores loss.label_smoothing."]),
        ("dpo", {"loss__type": "simpo", "loss__simpo_gamma": 1.0, "loss__beta": 2.0}, []),
        ("sft", {"loss__beta": 1.0, "loss__reduction": "sequence"}, ["loss.type=sft ignores loss.beta."]),
        ("grpo", {"loss__sft_weight": 1.0, "loss__beta": 0.1}, ["loss.type=grpo ignores loss.sft_weight."]),
        ("sft", {"lora__alpha": 8.0}, ["lora.rank=0 trains every weight, and ignores the other lora keys."]),
    ],
)
def test_keys_that_have_no_effect_are_warned_of(method, changes, expected):
    assert list(config_warnings(resolve(offline.config(method, "model", "run", **changes)))) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clip_high": 0.3}, "clips nothing, and ignores loss.clip_high"),
        ({"type": "cispo", "dual_clip": 3.0, "batch.epochs": 2}, "cispo ignores loss.dual_clip"),
        ({"type": "my.py:loss", "ratio": "sequence_sum"}, "my.py:loss ignores loss.ratio"),
        ({"kl_estimator": "k2"}, "loss.beta=0 ignores loss.kl_estimator"),
        ({"correction_cap": 3.0}, "none ignores loss.correction_cap"),
        ({"constant_length": 3}, "token ignores loss.constant_length"),
        ({"kl_horizon": 3}, "loss.kl_target=0 ignores loss.kl_horizon"),
        ({"beta": 0.1, "type": "rloo", "kl_estimator": "k3"}, "k3 in the reward"),
        ({"beta": 0.1, "kl_times_ratio": False}, "k3 in the loss follows KL(reference || policy)"),
    ],
)
def test_so_are_those_of_a_policy_gradient(changes, message):
    changes = {name if "." in name else f"loss.{name}": value for name, value in changes.items()}
    [warning] = config_warnings(resolve(tiny.config("model", "run", **changes)))
    assert message in warning


def test_an_evaluation_depends_on_neither_the_order_of_its_rows_nor_their_sets(model_folder, other_model, tmp_path):
    def evaluate(name, held_out):
        config = offline.config("kto", other_model, tmp_path / name, steps=0, reference__name=str(model_folder))
        return fit(config, train_data=rows, eval_data=held_out).metrics[0]

    rows, names = offline.rows("kto"), ("eval/loss", "eval/baseline", "eval/margin", "eval/entropy")
    whole, shuffled = evaluate("whole", rows), evaluate("shuffled", rows[1::2] + rows[::2])
    assert [shuffled[name] for name in names] == [whole[name] for name in names] and whole["eval/baseline"] > 0.01
    split = evaluate("split", {"a": rows[:4], "b": rows[4:]})
    assert [split[name] for name in names] == [whole[name] for name in names]
    assert split["eval/a/loss"] != split["eval/b/loss"]


class WeightsHeld:
    """A logger that notes how many copies of the model's MLPs exist."""

    def log(self, step, metrics):
        gc.collect()
        self.copies = len({id(x) for x in jax.live_arrays() if x.shape == (2, 32, 48)}) - self.before

    def close(self):
        pass


def test_with_lora_the_reference_takes_no_memory_and_the_sampler_follows_the_adapter(config, model_folder):
    held = WeightsHeld()
    held.before = 0
    held.log(0, {})
    held.before = held.copies
    tiny.change(config, steps=3, loss__beta=0.1, optimizer__learning_rate=0.02, **offline.LORA)
    result = fit(config, loggers=[held])
    assert held.copies == 1 and max(column(result, "rollout/logprob_gap")) < 1e-5
    assert column(result, "kl")[0] < 1e-7 < 1e-3 < column(result, "kl")[-1]
    before, after = tiny.tensors(model_folder), tiny.tensors(result.export)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if "_proj" in name}


def my_dpo(inputs):
    """Each token carries its pair's loss, and the sequence reduction averages over both replies."""
    signed = inputs.advantages * (inputs.logprobs - inputs.ref_logprobs)
    return -jax.nn.log_sigmoid(0.1 * losses.sequence_sum(signed, inputs.mask, inputs.group_ids)), {"one": jnp.ones(())}


def test_a_users_loss_equals_the_built_in_one(dpo, trained):
    result = fit(tiny.change(dpo, steps=3), loss=my_dpo, **DATA)
    for name in ("loss", "grad_norm"):
        assert column(result, name) == pytest.approx(column(trained, name)[:3], rel=1e-4)


def test_the_baselines_of_kto_and_bco_by_hand():
    """A token's log-ratio is its id, less its prompt's."""

    def score(name, examples):
        return [
            (e.tokens[e.targets_at] - e.tokens[0] if name == "policy" else 0 * e.targets_at) * 1.0 for e in examples
        ]

    def baseline(kind, rows):
        examples = [
            with_values([Example(np.array(tokens), np.arange(len(tokens)) > 0, group)], label=label)[0]
            for group, (tokens, label) in enumerate(rows)
        ]
        return kto(loss_type=kind).prepare(examples, Context(score))[0].values["baseline"][0]

    rows = [([1, 5, 5], True), ([2, 4], True), ([3, 2], False)]
    assert baseline("bco", rows) == ((8 + 2) / 2 - 1) / 2
    assert baseline("kto", rows) == pytest.approx((1 + 6 + 1) / 3)
    assert baseline("kto", [([9, 5], True), ([9, 4], False)]) == 0
