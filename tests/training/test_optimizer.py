"""The built-in optimizers against values worked by hand, and users' own against optax alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from jaxrl_llm import Model, Run, TrainState, UserError, fit, load_model, muon, per_layer
from jaxrl_llm.training.optimizer import make_optimizer, make_schedule
from tests import tiny

UP, NORM, EMBED = "layers.mlp.up_proj.weight", "layers.input_layernorm.weight", "embed_tokens.weight"


def built_in(name, rate, **options):
    return make_optimizer(name, optax.constant_schedule(rate), **options)


def ones(model):
    return model.spec.fill(lambda _, shape: jnp.ones(shape))


def noise(model, seed, scale=1.0):
    random = np.random.default_rng(seed)
    return {name: (scale * random.normal(size=x.shape)).astype(np.float32) for name, x in model.params.items()}


def updated(state, grads):
    return state.apply_gradients(jax.device_put(grads, state.model.spec.shardings))


def through_a_checkpoint(state, into, folder):
    with Run(folder) as run:
        run.restore(state)
        for step in run.steps(1):
            run.save(step, state)
    with Run(folder) as run:
        return run.restore(into)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1, 1, 1, 1]),
        ("warmup_constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(schedule, rates):
    made = make_schedule(schedule, 1.0, updates=6, warmup=2)
    assert [float(made(jnp.int32(n))) for n in range(6)] == pytest.approx(rates, rel=1e-5)


@pytest.mark.wide
def test_a_runs_schedule_counts_updates(config):
    tiny.change(config, steps=3, batch__epochs=2, optimizer__schedule="linear", optimizer__warmup_steps=1)
    rates = [line["learning_rate"] for line in fit(config).metrics]
    assert rates == pytest.approx([0.75e-3, 0.875e-3, 0.375e-3], rel=1e-5)


def test_clipping_and_decay_worked_by_hand(model_folder):
    model = tiny.load(model_folder)
    norm = np.sqrt(sum(leaf.size for leaf in model.params.values()))
    state = TrainState.create(model.with_params(ones(model)), built_in("sgd", 0.5, weight_decay=0.1, clip_norm=2.0))
    params = state.apply_gradients(ones(model)).model.params
    np.testing.assert_allclose(params[NORM], 1 - 1 / norm, rtol=1e-6)
    np.testing.assert_allclose(params[EMBED], 1 - 1 / norm - 0.05, rtol=1e-6)


def test_updates_below_bfloat16_resolution_add_up_across_a_checkpoint(model_folder, tmp_path):
    model = tiny.load(model_folder, dtype="bfloat16")
    state, spare = (TrainState.create(model.with_params(ones(model)), built_in("sgd", 1e-5)) for _ in range(2))
    grads = ones(model)
    for step in range(100):
        state = state.apply_gradients(grads)
        if step == 50:
            state = through_a_checkpoint(state, spare, tmp_path)
    np.testing.assert_allclose(state.model.params["norm.weight"], 0.999, atol=5e-6)


@pytest.mark.parametrize("by_layer", [False, True])
def test_moments_are_sharded_like_their_weights(model_folder, by_layer):
    optimizer = per_layer(optax.adam(0.1)) if by_layer else optax.adam(0.1)
    moment = TrainState.create(tiny.load(model_folder, fsdp=2, tensor=2), optimizer).opt_state[0].nu[UP]
    assert (moment[0] if by_layer else moment).addressable_shards[0].data.shape == (2, 24, 16)[by_layer:]


def test_offloading_gives_optaxs_updates_and_may_be_switched_at_a_checkpoint(model_folder, tmp_path):
    def create(offload):
        optimizer = built_in("adamw", 0.01, weight_decay=0.1, clip_norm=1.0)
        return TrainState.create(tiny.load(model_folder, fsdp=2, tensor=2), optimizer, offload=offload)

    state = create(["optimizer"])
    expected = jax.tree.map(np.array, state.model.params)
    decayed = {name: "norm" not in name for name in expected}
    peer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01, weight_decay=0.1, mask=decayed))
    peer_state, peer_update = peer.init(expected), jax.jit(peer.update)
    for step, (offload, scale) in enumerate([(["optimizer"], 1.0), ([], 1e-3), (["optimizer", "weights"], 1e-3)]):
        if step:
            state = through_a_checkpoint(state, create(offload), tmp_path / str(step))
        before, state = state, updated(state, grads := noise(state.model, step, scale))
        assert "weights" in offload or all(x.is_deleted() for x in jax.tree.leaves(before) if x.ndim)
        change, peer_state = peer_update(grads, peer_state, expected)
        expected = jax.tree.map(np.add, expected, change)
        assert tiny.relative_error(jax.device_get(state.model.params), expected) < 1e-6
        adam = state.opt_state["adam"]
        kinds = {moment.sharding.memory_kind for moment in jax.tree.leaves((adam.mu, adam.nu))}
        assert kinds == {"pinned_host" if offload else "device"}
    assert state.step == adam.count == 3


def test_an_update_holds_no_copy_of_the_state(model_folder):
    """On shapes alone, and real ones, since XLA fuses less in tiny arrays."""
    spec = tiny.load(model_folder, data=4).spec
    spec = spec.replace(arch=dataclasses.replace(spec.arch, hidden_size=1024, intermediate_size=4096, head_dim=128))
    state = TrainState.create(Model(spec, spec.abstract), built_in("adamw", 0.1, clip_norm=1.0))
    memory = state.update.lower(spec.trainable).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * max(leaf.size for leaf in spec.abstract.values())


OPTIMIZERS = {
    "adamw": optax.adamw(0.01),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=16),
    "accumulated": optax.MultiSteps(optax.lion(0.01), 2),
    "injected": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0.0, 4), momentum=0.9),
    "prodigy": contrib.prodigy(estim_lr0=1e-3),  # every weight's step depends on all the others' state
    "schedule_free": contrib.schedule_free_adamw(0.01, warmup_steps=1),
    "if_finite": optax.apply_if_finite(optax.adam(0.01), 3),
    "noisy": optax.noisy_sgd(0.01, key=0),
}
NARROW = {("adamw", ""), ("prodigy", "optimizer")}


@pytest.mark.parametrize(
    ("name", "offload"),
    [
        pytest.param(name, offload, marks=() if (name, offload) in NARROW else pytest.mark.wide)
        for name in OPTIMIZERS
        for offload in ("", "optimizer")
    ],
)
def test_any_optax_transformation_does_what_it_does_alone(model_folder, tmp_path, name, offload):
    optimizer = OPTIMIZERS[name]
    state, spare = (
        TrainState.create(tiny.load(model_folder, fsdp=2, tensor=2), optimizer, offload=offload.split())
        for _ in range(2)
    )
    start = expected = jax.tree.map(np.array, state.model.params)
    peer_state, peer_update = optimizer.init(expected), jax.jit(optimizer.update)
    for step in range(4):
        state = through_a_checkpoint(state, spare, tmp_path) if step == 3 else state
        state = updated(state, grads := noise(state.model, step))
        change, peer_state = peer_update(grads, peer_state, expected)
        expected = jax.tree.map(np.add, expected, change)
    ours, theirs = (jax.tree.map(np.subtract, x, start) for x in (jax.device_get(state.model.params), expected))
    assert np.abs(theirs[UP]).max() > 1e-4 and tiny.relative_error(ours, theirs) < 1e-3


def test_a_checkpoint_of_another_optimizer_is_refused(model_folder, tmp_path):
    adam, sgd = (TrainState.create(tiny.load(model_folder), x) for x in (optax.adam(0.1), optax.sgd(0.1)))
    with pytest.raises(UserError, match="another model or optimizer"):
        through_a_checkpoint(adam, sgd, tmp_path)


@pytest.mark.parametrize(
    ("optimizer", "rms"),
    [
        (built_in("muon", 1.0), 0.2),
        pytest.param(muon(1.0), 0.2, marks=pytest.mark.wide),
        (contrib.muon(1.0), None),
    ],
    ids=["by name", "ours", "optax's"],
)
def test_muon_orthogonalises_each_layers_matrix_and_leaves_norms_to_adam(model_folder, optimizer, rms):
    """Its five Newton-Schulz steps bring each singular value to between 0.68 and 1.21."""
    model = tiny.load(model_folder, fsdp=2, tensor=2)
    grads, start = noise(model, 0), jax.tree.map(np.array, model.params)
    grads[UP][1] *= 1e-3
    fall = jax.tree.map(np.subtract, start, updated(TrainState.create(model, optimizer), grads).model.params)
    for gradient, change in zip(grads[UP], fall[UP], strict=True):
        u, _, v = np.linalg.svd(gradient, full_matrices=False)
        values = u.T @ change @ v.T / (rms * np.sqrt(48) if rms else 1.0)
        assert 0.67 < np.diag(values).min() < np.diag(values).max() < 1.22
        assert np.abs(values - np.diag(np.diag(values))).max() < 1e-3
    for name in (NORM, EMBED) if rms else (NORM,):
        steps = fall[name] * np.sign(grads[name])
        assert steps.min() > 0.9 and np.ptp(steps) < 1e-2


def test_per_layer_gives_each_layer_its_own_norm(model_folder):
    model = tiny.load(model_folder)
    grads, start = noise(model, 0), np.array(model.params[UP])
    grads[UP][1] *= 100
    state = TrainState.create(model, per_layer(optax.chain(optax.clip_by_block_rms(0.01), optax.sgd(1.0))))
    change = updated(state, grads).model.params[UP] - start
    np.testing.assert_allclose(np.sqrt(np.square(change).mean((1, 2))), 0.01, rtol=1e-4)


def test_mistakes_are_named(model_folder):
    model, frozen = tiny.load(model_folder), load_model(model_folder, tiny.mesh(), dtype="bfloat16", trainable=False)[0]
    for given, optimizer, offload, message in [
        (model, optax.adam, (), "should be an optax transformation"),
        (model, optax.adam(0.1), ["moments"], "offload may hold"),
        (frozen, optax.adam(0.1), (), "trainable=True"),
    ]:
        with pytest.raises(UserError, match=message):
            TrainState.create(given, optimizer, offload=offload)


def test_flags_and_random_keys_are_restored_into_shapes_alone(model_folder, tmp_path):
    optimizer, model = optax.apply_if_finite(optax.noisy_sgd(0.01, key=0), 3), tiny.load(model_folder)
    shapes = TrainState.create(Model(model.spec, model.spec.abstract, model.source), optimizer)
    state = TrainState.create(model, optimizer).apply_gradients(ones(model))
    restored = through_a_checkpoint(state, shapes, tmp_path)
    ours, expected = (x.apply_gradients(ones(model)).model.params[UP] for x in (restored, state))
    np.testing.assert_array_equal(ours, expected)


def test_a_checkpoint_with_narrower_moments_is_refused(model_folder, tmp_path):
    narrow, wide = (TrainState.create(tiny.load(model_folder), optax.adam(1, mu_dtype=x)) for x in ("bfloat16", None))
    with pytest.raises(UserError, match=r"another model or optimizer.* in float32"):
        through_a_checkpoint(narrow, wide, tmp_path)
