"""The kernels and context parallelism, as far as a CPU can run, lower and compile them."""

import functools
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import UserError, load_model
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.data.batch import Example
from jaxrl_llm.data.packing import pack
from jaxrl_llm.models import kernel_check
from jaxrl_llm.models.attention import packed_attention
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.models.kernels import flash, grouped_triton, splash, xla
from jaxrl_llm.models.kernels.choice import best_attention, best_experts
from jaxrl_llm.models.model import make_spec
from jaxrl_llm.parallel.mesh import data_shards, sharding
from jaxrl_llm.run.parts.build import Parts
from jaxrl_llm.sampling.jax import sizes
from tests import tiny
from tests.models.test_kernels import assert_attends, long_tree
from tests.sampling.abstract import trace_sampler
from tests.training.test_grad_fn import trace_step

wide = functools.partial(pytest.param, marks=pytest.mark.wide)
MIXED = {"model_type": "gemma3_text", "architectures": None, "sliding_window": 512, "sliding_window_pattern": 2}
EXPERTS = {"model_type": "qwen3_moe", "architectures": None, "num_experts": 8, "moe_intermediate_size": 16}


def tiny_model(mesh, dtype="float32", remat="full", attention="auto", **changes):
    return make_spec(read_architecture(tiny.CONFIG | changes), mesh, jnp.dtype(dtype), remat, attention=attention)


def abstract_batch(mesh, tokens):
    values = {"advantages": np.ones(tokens)}
    examples = [Example(np.zeros(tokens + 1, int), np.arange(tokens + 1) > 0, 0, values)]
    batch, layout = next(pack(examples, data_shards(mesh), tokens)).batch, sharding(mesh, "batch")
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout), batch), examples


def lower_step(model, tokens, platform=None):
    with jax.set_mesh(model.mesh):
        traced = trace_step(model, *abstract_batch(model.mesh, tokens))
        return traced.lower(lowering_platforms=platform and (platform,))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head", "window", "axes"),
    [
        (4, 2, 10, 0, {}),
        (2, 1, 8, 140, {}),
        wide(3, 3, 128, 0, {}),
        *(wide(6, 2, 8, n, {"context": 4}) for n in (0, 9)),
    ],
    ids=str,
)
def test_splash_matches_attention_written_out_whole(heads, kv_heads, head, window, axes):
    with jax.set_mesh(tiny.mesh(**axes)):
        assert_attends(functools.partial(packed_attention, kernel="splash"), long_tree(), heads, kv_heads, head, window)


@pytest.mark.wide
@pytest.mark.parametrize("family", [MIXED, EXPERTS], ids=["mixed", "experts"])
@pytest.mark.parametrize(("attention", "experts"), [("splash", "ragged"), ("triton", "triton")])
def test_kernels_match_xla_in_bfloat16(attention, experts, family):
    model = tiny_model(tiny.mesh(), "bfloat16", attention=attention, **family).replace(experts=experts)
    assert kernel_check.checked(model, attention) is model


def leaks(q, k, v, sinks, span_end, **_):
    return flash.attend(xla, flash.Ring(), q, k, v, sinks, jnp.full_like(span_end, len(q)), None, 0)


def loses_gradient(q, k, v, sinks, span_end, **_):
    return flash.attend(xla, flash.Ring(), q, jax.lax.stop_gradient(k), v, sinks, span_end, None, 0)


def crashes(*_, **__):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("kernel", "message"), [(crashes, "no such kernel"), (loses_gradient, "differs from"), wide(leaks, "differs from")]
)
def test_a_faulty_kernel_is_replaced_or_refused(kernel, message, monkeypatch, caplog):
    monkeypatch.setattr(splash, "attend", kernel)
    monkeypatch.setattr(kernel_check, "attention_fault", functools.cache(kernel_check.attention_fault.__wrapped__))
    model = tiny_model(tiny.mesh(fsdp=2), "bfloat16", attention="splash")
    assert kernel_check.checked(model, "auto").attention == "xla" and message in caplog.text
    with pytest.raises(UserError, match=f"model.attention=splash: .*{message}"):
        kernel_check.checked(model, "splash")


@pytest.mark.parametrize(("faulty", "left"), [(["mosaic"], "triton"), (["mosaic", "triton"], "xla")])
def test_hopper_falls_back_one_kernel_at_a_time(faulty, left, monkeypatch, caplog):
    hopper = types.SimpleNamespace(platform="gpu", compute_capability="9.0")
    monkeypatch.setattr(kernel_check, "best_attention", lambda _, *rest, after: best_attention(hopper, *rest, after))
    monkeypatch.setattr(kernel_check, "attention_fault", lambda kernel, *_: "is wrong" * (kernel in faulty))
    assert kernel_check.checked(tiny_model(tiny.mesh(), "bfloat16", attention="mosaic"), "auto").attention == left
    assert re.findall(r"(\w+) attention is wrong", caplog.text) == faulty and f"Using {left}" in caplog.text


def drops_a_row(d_y, x, sizes, average, outer=grouped_triton.outer):
    return outer(d_y, x, sizes - (sizes == 1), average)


@pytest.mark.parametrize(("outer", "message"), [(crashes, "no such kernel"), (drops_a_row, "differs from xla")])
def test_a_faulty_kernel_for_experts_is_replaced(outer, message, monkeypatch, caplog):
    monkeypatch.setattr(grouped_triton, "outer", outer)
    monkeypatch.setattr(kernel_check, "experts_fault", kernel_check.experts_fault.__wrapped__)
    model = tiny_model(tiny.mesh(), "bfloat16", **EXPERTS).replace(experts="triton")
    assert kernel_check.checked(model, "auto").experts == "xla"
    assert re.search(f"triton experts .*{message}.*Using xla", caplog.text)


def test_a_user_can_turn_the_experts_kernel_off(model_folder, monkeypatch):
    monkeypatch.setattr("jaxrl_llm.models.model.best_experts", lambda *_: "triton")  # as on a GPU
    for asked, kernel in (("auto", "triton"), ("xla", "xla")):
        config = tiny.config(model_folder, "unused", model__experts=asked)
        model, _ = load_model(model_folder, tiny.mesh(), experts=asked)
        assert model.spec.experts == Parts(resolve(config)).policy.spec.experts == kernel


def test_the_kernel_goes_by_the_device_and_the_type():
    def chosen(platform, capability="", dtype="bfloat16", head=128):
        place = types.SimpleNamespace(platform=platform, compute_capability=capability), jnp.dtype(dtype)
        return best_attention(*place, head), best_experts(*place)

    assert chosen("tpu") == chosen("tpu", dtype="float32") == ("splash", "ragged")
    assert {chosen("gpu", capability) for capability in ("8.0", "8.9", "10.0")} == {("triton", "triton")}
    assert chosen("gpu", "9.0") == ("mosaic", "triton") and chosen("gpu", "9.0", head=256) == ("triton", "triton")
    others = chosen("cpu"), chosen("gpu", "7.5"), chosen("gpu", "gfx942"), chosen("gpu", "9.0", "float32")
    assert set(others) == {("xla", "xla")}
    with pytest.raises(UserError, match="mosaic attention needs bfloat16 on a Hopper GPU"):
        kernel_check.checked(tiny_model(tiny.mesh(), attention="mosaic"), "mosaic")


def test_the_step_lowers_for_cuda_with_mosaic_and_runs_its_forward_once():
    model = tiny_model(tiny.mesh(tensor=2, context=2), "bfloat16", "matmuls", "mosaic")
    text = lower_step(model, 3072, "cuda").as_text()
    assert text.count("@mosaic_gpu_v2(") == 3 and not re.search(r"tensor<[\dx]*3072x[\dx]*3072", text)


def test_the_step_lowers_for_tpu_with_splash_and_no_square_array(monkeypatch):
    """As far as it goes without libtpu. tests/tpu compiles it."""
    monkeypatch.setattr(splash, "platform", lambda: "tpu")
    model = tiny_model(tiny.mesh(tensor=2, context=2), "bfloat16", attention="splash")
    text = lower_step(model, 3072, "tpu").as_text()
    assert text.count("@tpu_custom_call(") == 4  # forward, again for remat, and the gradients of q and of k and v
    assert not re.search(r"tensor<[\dx]*3072x[\dx]*3072", text)


@pytest.mark.wide
@pytest.mark.parametrize(("kernel", "platform"), [("splash", "tpu"), ("mosaic", "cuda")])
@pytest.mark.parametrize("family", [MIXED, EXPERTS], ids=["mixed", "experts"])
def test_sliding_layers_and_experts_lower_for_accelerators(kernel, platform, family, monkeypatch):
    monkeypatch.setattr(splash, "platform", lambda: platform)
    model = tiny_model(tiny.mesh(tensor=2, expert=2), "bfloat16", attention=kernel, head_dim=128, **family)
    model = model.replace(experts="ragged" if platform == "tpu" else "xla")
    text = lower_step(model, 3072, platform).as_text()
    assert ("ragged_dot" in text) == (family is EXPERTS and platform == "tpu")
    assert not re.search(r"tensor<[\dx]*3072x[\dx]*3072", text)


def test_temporary_memory_grows_with_the_row_and_not_its_square():
    short, long = (
        lower_step(tiny_model(tiny.mesh()), tokens).compile().memory_analysis().temp_size_in_bytes
        for tokens in (2048, 20480)
    )
    assert long <= 12 * short


def test_context_devices_gather_no_row_and_split_the_memory():
    whole, split = (
        lower_step(tiny_model(tiny.mesh(context=parts), vocab_size=4096, num_key_value_heads=4), 2200).compile()
        for parts in (1, 4)
    )
    gathered = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather", split.as_text())
    assert gathered and "all-to-all" in split.as_text()
    assert not {"550", "2200", "2304"} & {size for shape in gathered for size in shape.split(",")}  # 2304: in chunks
    for part in ("temp", "argument"):
        sizes = [getattr(program.memory_analysis(), f"{part}_size_in_bytes") for program in (whole, split)]
        assert sizes[1] < 0.35 * sizes[0]


@pytest.mark.parametrize(
    ("part", "options"),
    [("decode", {}), wide("prefill", {"longest": 65536}), wide("decode", {"is_turn": True, "samples": 1})],
    ids=str,
)
def test_the_sampler_lowers_for_a_tpu_with_a_table_that_fits_its_scalar_memory(monkeypatch, part, options):
    for module in [x for name, x in sys.modules.items() if name.startswith("jax.") and "get_device_kind" in vars(x)]:
        monkeypatch.setattr(module, "get_device_kind", lambda: "TPU v5 lite")
        monkeypatch.setattr(module, "get_num_device_cores", lambda: 1, raising=False)
    monkeypatch.setattr(sizes, "_CPU", sizes._ACCELERATOR)
    spec = tiny_model(tiny.mesh(fsdp=2, tensor=2), "bfloat16", attention="splash", **MIXED)
    with jax.set_mesh(spec.mesh):
        traced = trace_sampler(spec, part, **{"requests": 1024, "longest": 8192} | options)
        calls = re.findall(r".*@tpu_custom_call.*", traced.lower(lowering_platforms=("tpu",)).as_text())
    tables = {int(rows) * int(columns) for call in calls for rows, columns in re.findall(r"<(\d+)x(\d+)xi32>", call)}
    assert 4 * max(tables) == 2**19
