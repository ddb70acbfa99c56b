"""A server start for each case, so too slow for every change."""

import numpy as np
import pytest

from jaxrl_llm import UserError, fit
from tests import tiny
from tests.peers import reference
from tests.vllm.servers import FAST, KEY, ROWS, RealServer, assert_on_policy, through
from tests.vllm.test_uploads import Client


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
