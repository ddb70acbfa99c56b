"""A server start for each case, so too slow for every change."""

import threading

import jax
import numpy as np
import pytest

from jaxrl_llm import UserError, fit
from jaxrl_llm.sampling.sampler import SamplingParams
from tests import tiny
from tests.peers import reference
from tests.peers.test_stored_forms import as_fp8, as_mxfp4
from tests.vllm import servers
from tests.vllm.proxy import Proxy
from tests.vllm.servers import FAST, KEY, REQUESTS, ROWS, SAMPLING, RealServer, assert_on_policy, through
from tests.vllm.test_uploads import Client

# Each with the changes that leave out what vLLM ignores, and spell out what it has no default for.
UNLIKE_LAYERS = {
    **{name: {} for name in ("qwen3_5", "qwen3_5_moe", "olmo_hybrid", "glm4_moe", "deepseek_v3", "gemma4")},
    "qwen3_5_multimodal": {"attention_bias": False},
    "gemma4_moe_multimodal": {},
    "gpt_oss": {
        "swiglu_limit": 7.0,
        "rope_parameters": reference.YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "glm4_moe_lite": {"rope_interleave": True, "attention_bias": False, "mlp_layer_types": None},
}
SPLIT = ("qwen3_5_moe", "gpt_oss", "deepseek_v3")  # over two workers
LAYERWISE = ("gpt_oss", "glm4_moe_lite")  # the way that vLLM reloads a model which it quantises or offloads


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_each_family_stays_on_policy(tmp_path, family, tied):
    model = tiny.write_family(tmp_path / "model", family, tied)
    tensor_parallel = "2" if (family, tied) in (("qwen2", False), ("qwen3", True)) else "1"
    with RealServer(model, tmp_path / "log", "--skip-load", "--tensor-parallel-size", tensor_parallel) as server:
        config = through(tiny.config(model, tmp_path / "run"), server.wait().url, steps=5, **FAST)
        assert_on_policy(fit(config, train_data=ROWS), 5)


@pytest.mark.parametrize("family", ["mistral", "gemma3", "gemma3_multimodal", "olmo2", "olmo3", "qwen3_moe"])
def test_windows_norms_and_experts_stay_on_policy(tmp_path, family):
    model = reference.write_model(tmp_path / "model", family)
    if family == "mistral":  # whose repositories hold a second format
        for name in ("params.json", "consolidated.safetensors"):
            (model / name).write_text("{}")
    with RealServer(model, tmp_path / "log", *["--skip-load"] * (family != "mistral")) as server:
        config = through(tiny.config(model, tmp_path / "run"), server.wait().url, steps=3, mesh__expert=2, **FAST)
        assert_on_policy(fit(config, train_data=ROWS), 3)


def nudged(model, share):
    """With that share of the values changed, in every weight."""
    random = np.random.default_rng(0)

    def nudge(x):
        return x + (random.normal(0, 0.1, x.shape) * (random.random(x.shape) < share)).astype(x.dtype)

    return model.with_params(jax.tree.map(nudge, model.params))


def assert_nothing_outlives_an_update(server, model):
    """No cached prefix, no state of a running completion, and no weight that vLLM derives from others."""
    versions, request, started = [model, other := nudged(model, 1), nudged(other, 0.05)], REQUESTS[0], threading.Event()
    with Proxy(server.url) as proxy, servers.connect(model, proxy.url, in_flight=True) as sampler:
        proxy.on_choice = lambda _: started.set()
        sampler.update_weights(model, 0)
        running = servers.submit(sampler, [request], SamplingParams(samples=1, max_new_tokens=440, temperature=0.7))
        assert started.wait(120)
        for version in (1, 2):
            sampler.update_weights(versions[version], version)
            assert (
                servers.largest_gap(versions[version], servers.submit(sampler, REQUESTS, SAMPLING).result(120)) < 1e-3
            )
        [[completion]] = running.result(240)
    assert {0, 1} <= set(completion.policy_versions) and proxy.uploads[2].size < proxy.uploads[0].size / 4
    under = [servers.trainer_logprobs(weights, request.prompt_ids, completion.ids) for weights in versions]
    # What is stale shows at once. Over hundreds of tokens two experts may tie, and rounding then picks one.
    for version in set(completion.policy_versions):
        first = np.flatnonzero(np.equal(completion.policy_versions, version))[:32]
        np.testing.assert_allclose(np.take(completion.logprobs, first), under[version][first], atol=1e-3)


@pytest.mark.parametrize("family", UNLIKE_LAYERS)
def test_stacks_of_unlike_layers_stay_on_policy(tmp_path, monkeypatch, family):
    """The servers read the checkpoint where they can, so a weight that an update misses is stale, and not random."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise" if family in LAYERWISE else "auto")
    model = reference.write_model(tmp_path / "model", family, **UNLIKE_LAYERS[family])
    with RealServer(model, tmp_path / "log", "--tensor-parallel-size", "2" if family in SPLIT else "1") as server:
        config = through(tiny.config(model, tmp_path / "run"), server.wait().url, steps=3, **FAST)
        assert_on_policy(fit(config, train_data=ROWS), 3)
        assert_nothing_outlives_an_update(server, tiny.load(model))


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_a_runs_own_server_follows_a_quantised_checkpoint(tmp_path, family):
    model = reference.write_model(tmp_path / "model", family, **UNLIKE_LAYERS[family])
    as_mxfp4(model) if family == "gpt_oss" else as_fp8(model, [4, 4])
    own = {"rollout__server_python": str(servers.SCRIPTS / "python")}
    own["rollout__server_flags"] = "--enforce-eager --block-size 32 --kv-cache-memory-bytes 4000000"
    config = through(tiny.config(model, tmp_path / "run"), steps=3, **own, **FAST)
    assert_on_policy(fit(config, train_data=ROWS), 3)


def test_a_bfloat16_server_routes_by_the_float32_bias(tmp_path):
    """Adding to every expert's bias changes no choice, unless it is rounded. The odd rank misaligns its bytes."""
    folder = reference.write_model(tmp_path / "model", "deepseek_v3", q_lora_rank=21)
    model, sampled = tiny.load(folder), []
    [name] = (name for name in model.params if name.endswith("e_score_correction_bias"))
    bias = model.params[name] - 7
    with (
        RealServer(folder, tmp_path / "log", "--dtype", "bfloat16") as server,
        servers.connect(model, server.wait().url) as sampler,
    ):
        for version, values in enumerate([bias, bias + 64, (bias + 64).astype("bfloat16").astype("float32")]):
            sampler.update_weights(model.with_params({name: values}), version)
            sampler.settle()
            sampled.append(Client(server, run="").sample()[1])
    assert sampled[0] == sampled[1] and not np.allclose(sampled[0], sampled[2], atol=0.05)


def test_after_twenty_deltas_a_server_equals_one_started_cold_from_the_export(config, model_folder, tmp_path):
    def sample(server):
        client = Client(server.wait(), run="")
        return client.sample()[1]

    tiny.change(config, steps=20, optimizer__learning_rate=1e-4, export__dtype="bfloat16")
    with RealServer(model_folder, tmp_path / "log", "--dtype", "bfloat16") as server:
        start = sample(server)
        # The last evaluation is what sends the last weights.
        result = fit(through(config, server.url), train_data=ROWS, eval_data=ROWS[:1])
        streamed = sample(server)
    whole, *deltas = (line["sync/bytes"] for line in result.metrics[1:])
    assert len(deltas) == 19 and max(deltas) < whole / 2
    with RealServer(result.export, tmp_path / "log", "--dtype", "bfloat16") as cold:
        assert sample(cold) == streamed and not np.allclose(streamed, start, atol=1e-2)


def test_a_server_whose_logprobs_ignore_the_temperature_is_refused(config, model_folder, tmp_path):
    with (
        RealServer(model_folder, tmp_path / "log", "--logprobs-mode", "raw_logprobs") as server,
        pytest.raises(UserError, match="ignore the temperature"),
    ):
        fit(through(config, server.wait().url))


def test_in_bfloat16_a_server_samples_the_adapter_that_is_trained(config, model_folder, tmp_path):
    """The gap stays that of the first step, whose adapter is zero, both when it is mostly rounded away and when not."""
    with RealServer(model_folder, tmp_path / "log", "--dtype", "bfloat16") as server:
        through(config, server.wait().url, steps=6, model__dtype="bfloat16", lora__rank=4, loss__keep_reference=True)
        for rate in (1e-4, 2e-2):
            tiny.change(config, workdir=str(tmp_path / str(rate)), optimizer__learning_rate=rate)
            metrics = fit(config, train_data=ROWS).metrics
            gaps = [line["rollout/logprob_gap"] for line in metrics]
            print(f"At learning rate {rate}: gaps {np.round(gaps, 4)}, KL {metrics[-1]['kl']:.2g}")
            assert max(gaps) < min(2 * gaps[0], 0.02) and metrics[-1]["kl"] > 0
    assert metrics[-1]["kl"] > 0.05
