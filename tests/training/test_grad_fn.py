import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl_llm import TrainState, UserError, logprobs, losses, make_grad_fn, with_values
from jaxrl_llm.data.batch import Example
from jaxrl_llm.data.packing import pack
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.models.model import Model, make_spec
from jaxrl_llm.parallel.arrays import to_devices
from jaxrl_llm.parallel.mesh import sharding
from jaxrl_llm.training.grad_fn import fixed_of
from tests import tiny


def make_examples(advantages=(1.0, -0.5, 0.0, 2.0)):
    random, examples = np.random.default_rng(0), []
    for group in range(3):
        prompt = np.r_[1, 5, random.integers(0, 64, 4 + 5 * group)]
        for advantage in advantages:
            n = random.integers(1, 9)
            values = {"advantages": np.full(n, advantage)}
            tokens = np.r_[prompt, random.integers(0, 4, n)]
            examples.append(Example(tokens, np.arange(len(tokens)) >= len(prompt), group, values))
    return examples


def grpo(outputs, batch, counts):
    values, metrics = losses.grpo_loss(batch.loss_inputs(outputs))
    return batch.reduce(values, counts), batch.means(metrics | {"entropy": outputs.entropy}, counts)


def trace_step(spec, batch, examples):
    """Of a model without weights."""
    fixed = fixed_of(Model(spec, spec.abstract), examples, {})
    return make_grad_fn(grpo).programs(spec).accumulate.trace(spec.trainable, spec.trainable, fixed, batch)


def one_update(folder, examples, micro_tokens=128, accumulate_dtype="float32", grad_fn=None, **options):
    state = TrainState.create(tiny.load(folder, **options), optax.sgd(1.0))
    before = jax.tree.map(np.array, state.model.params)
    grad_fn = grad_fn or make_grad_fn(grpo, micro_tokens=micro_tokens, accumulate_dtype=accumulate_dtype)
    grads, metrics = grad_fn(state.model, examples)
    state = state.apply_gradients(grads)
    assert state.step == 1
    return {name: np.asarray(state.model.params[name]) - before[name] for name in before}, metrics


@pytest.fixture(scope="module")
def grad_fn():
    """Tests that share it trace the model once."""
    return make_grad_fn(grpo, micro_tokens=128)


@pytest.fixture(scope="module")
def whole(model_folder, grad_fn):
    return one_update(model_folder, make_examples(), grad_fn=grad_fn)


@pytest.mark.parametrize(
    "options",
    [
        {"micro_tokens": 24},
        {"micro_tokens": 24, "data": 2, "fsdp": 2, "remat": "full"},
        pytest.param({"micro_tokens": 24, "fsdp": 2, "tensor": 2, "remat": "matmuls"}, marks=pytest.mark.wide),
        # A ring, since a device has one key head.
        pytest.param({"micro_tokens": 25, "tensor": 2, "context": 2, "remat": "full"}, marks=pytest.mark.wide),
        pytest.param({"micro_tokens": 64, "context": 4, "remat": "attention"}, marks=pytest.mark.wide),  # two rings
    ],
    ids=str,
)
def test_the_update_does_not_depend_on_micro_batches_mesh_or_remat(model_folder, whole, options):
    change, metrics = one_update(model_folder, make_examples(), **options)
    assert tiny.relative_error(change, whole[0]) < 1e-4
    assert metrics == pytest.approx(whole[1], rel=1e-5)


def with_experts(**axes):
    moe = {"model_type": "qwen3_moe", "architectures": None, "num_experts": 4, "num_experts_per_tok": 2}
    arch = read_architecture(tiny.CONFIG | moe | {"moe_intermediate_size": 16})
    return make_spec(arch, tiny.mesh(**axes), jnp.dtype("float32"), "matmuls")


@pytest.mark.wide
def test_experts_on_several_devices_give_the_gradient_of_one():
    found = []
    for spec in (with_experts(), with_experts(expert=2, context=2)):
        params = spec.fill(lambda name, shape: np.random.default_rng(0).normal("norm" in name, 0.15, shape))
        found.append(jax.device_get(make_grad_fn(grpo, micro_tokens=128)(Model(spec, params), make_examples())[0]))
    assert all(x.any() for x in found[0].values()) and tiny.relative_error(*found) < 1e-4


def test_the_gradient_of_experts_that_are_not_cast_can_be_added_in_place():
    spec, examples = with_experts(), make_examples()
    with jax.set_mesh(spec.mesh):
        grads, _ = trace_step(spec, next(pack(examples, 1, 128)).batch, examples).out_info
    assert grads.keys() == spec.trainable.keys()


def test_sharing_prefixes_equals_one_sequence_at_a_time(model_folder, grad_fn, whole):
    model, examples = tiny.load(model_folder), make_examples()
    accumulate, fixed = grad_fn.programs(model.spec).accumulate, fixed_of(model, examples, {})
    grads = grad_fn.programs(model.spec).zeros()
    for example in examples:
        with jax.set_mesh(model.spec.mesh):
            batch = to_devices(next(pack([example], 1, 128)).batch, sharding(model.spec.mesh, "batch"))
            grads, _ = accumulate(grads, model.params, fixed, batch)
    assert tiny.relative_error(jax.tree.map(np.negative, grads), whole[0]) < 1e-4


def test_skipping_zero_advantages_changes_neither_update_nor_metrics(model_folder, grad_fn, whole):
    examples = [dataclasses.replace(e, needs_gradient=e.values["advantages"].any()) for e in make_examples()]
    change, metrics = one_update(model_folder, examples, grad_fn=grad_fn)
    assert tiny.relative_error(change, whole[0]) < 1e-4
    assert metrics == pytest.approx(whole[1], rel=1e-5)


def test_bfloat16_compute_is_close_and_keeps_float32_weights(model_folder, whole):
    change, _ = one_update(model_folder, make_examples(), dtype="bfloat16", fsdp=2, tensor=2)
    assert {value.dtype for value in change.values()} == {np.dtype("float32")}
    assert 1e-4 < tiny.relative_error(change, whole[0]) < 0.1


@pytest.mark.wide
def test_summing_in_bfloat16_rounds_only_the_gradient(model_folder, whole):
    change, metrics = one_update(model_folder, make_examples(), 24, "bfloat16", remat="full")
    assert 1e-4 < tiny.relative_error(change, whole[0]) < 0.02
    assert metrics["loss"] == pytest.approx(whole[1]["loss"], rel=1e-5)


def test_no_examples_and_tied_ones_have_a_gradient_of_zero(model_folder, grad_fn):
    tied = [dataclasses.replace(example, needs_gradient=False) for example in make_examples(advantages=(0.0, 0.0))]
    for examples in ([], tied):
        grads, metrics = grad_fn(tiny.load(model_folder), examples)
        assert metrics["loss"] == metrics["grad_norm"] == 0 and not any(
            np.any(x) for x in jax.device_get(grads).values()
        )


def test_a_loss_that_is_not_reduced_is_refused(model_folder):
    grad_fn = make_grad_fn(lambda outputs, batch, counts: losses.grpo_loss(batch.loss_inputs(outputs)))
    with pytest.raises(UserError, match="has to return scalars"):
        grad_fn(tiny.load(model_folder), make_examples())


@pytest.mark.parametrize("token", [64, -100])
def test_a_token_that_the_model_lacks_is_refused(model_folder, token):
    with pytest.raises(UserError, match=f"token id {token}, and the model's vocab_size is 64"):
        make_grad_fn(grpo)(tiny.load(model_folder), [Example([1, 63, token], [0, 1, 1])])


def compile_step(tokens, remat="none", axes=None, **changes):
    model = make_spec(read_architecture(tiny.CONFIG | changes), tiny.mesh(**axes or {}), jnp.dtype("float32"), remat)
    values = {"advantages": np.ones(tokens // 4 - 1)}
    examples = [Example(np.full(tokens // 4, n), np.arange(tokens // 4) > 0, n, values) for n in range(4)]
    batch = next(pack(examples, model.mesh.shape["data"], tokens)).batch
    with jax.set_mesh(model.mesh):
        return trace_step(model, jax.device_put(batch, jax.P("data")), examples).lower().compile()


def test_no_tokens_by_vocabulary_tensor_exists():
    logits_bytes = 4 * 2048 * 150_000 * 4
    assert compile_step(4 * 2048, vocab_size=150_000).memory_analysis().temp_size_in_bytes < logits_bytes / 10


@pytest.mark.wide
def test_each_remat_policy_saves_memory():
    none, matmuls, full = (
        compile_step(2048, remat, num_hidden_layers=16).memory_analysis().temp_size_in_bytes
        for remat in ("none", "matmuls", "full")
    )
    assert none > 1.5 * matmuls > 3 * full


def test_data_shards_exchange_no_activations():
    program = compile_step(512, axes={"data": 4}).as_text()
    assert "all-reduce" in program and not re.search("all-gather|all-to-all|collective-permute", program)


def test_a_loss_of_pairs_never_gets_half_of_one(model_folder):
    def loss(outputs, batch, counts):
        pairs = batch.groups(counts)
        return pairs.mean(jnp.subtract(*pairs.sides(outputs.logprobs)) ** 2), {}

    model, grad_fn = tiny.load(model_folder), make_grad_fn(loss, micro_tokens=128)
    examples = with_values(make_examples(advantages=(1.0, 0.0)), label=[1, 0] * 3)
    with pytest.raises(UserError, match="keeps_group=True"):
        grad_fn(model, examples)
    examples = [dataclasses.replace(x, keeps_group=True, needs_gradient=n % 2 == 0) for n, x in enumerate(examples)]
    sums = np.array([x.sum() for x in logprobs(model, examples, micro_tokens=128)])
    assert grad_fn(model, examples)[1]["loss"] == pytest.approx(np.mean((sums[::2] - sums[1::2]) ** 2), rel=1e-5)


def test_a_loss_without_metrics_and_a_mask_without_the_prompt_are_refused(model_folder):
    with pytest.raises(UserError, match="a dict of metrics"):
        make_grad_fn(lambda *given: grpo(*given)[0])(tiny.load(model_folder), make_examples())
    with pytest.raises(ValueError, match=r"loss_mask has shape \(2,\)"):
        Example([3, 4, 5], [0, 1])
