import json
import sys
from pathlib import Path

import pytest

from jaxrl_llm import UserError
from jaxrl_llm.vllm_plugin.serve import as_trained, vllm_arguments, vllm_environment
from tests import tiny


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def test_other_flags_pass_through_and_the_host_is_loopback():
    arguments = " ".join(vllm_arguments(["a/b", "--skip-load", "--port", "9", "-tp", "2", "--hos=0.0.0.0"]))
    assert arguments.startswith("serve a/b ") and "--logprobs-mode processed_logprobs" in arguments
    assert arguments.endswith("--load-format dummy --port 9 -tp 2 --hos=0.0.0.0 --host 127.0.0.1")


def test_a_pinned_model_is_served_at_its_revision(tmp_path):
    assert vllm_arguments(["a/b@v2"])[:4] == ["serve", "a/b", "--revision", "v2"]
    (folder := tmp_path / "b@v2").mkdir()
    assert (arguments := vllm_arguments([str(folder)]))[1] == str(folder) and "--revision" not in arguments


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "gpu-1", "127.0.0.1.example.com"])
def test_an_address_that_others_can_reach_needs_a_key(host, monkeypatch):
    for flags in ([], ["--api-key", ""]):
        with pytest.raises(UserError, match="VLLM_API_KEY"):
            vllm_arguments(["model", f"--host={host}", *flags])
    assert vllm_arguments(["model", "--host", host, "--api-key", "k"])[-4:] == ["--api-key", "k", "--host", host]
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert vllm_arguments(["model", "--host", host])[-1] == host


def test_the_plugin_joins_the_others_and_development_mode_is_off():
    environment = vllm_environment({"VLLM_PLUGINS": "mine", "VLLM_SERVER_DEV_MODE": "1"})
    assert environment.items() >= {"VLLM_PLUGINS": "mine,jaxrl_llm", "VLLM_SERVER_DEV_MODE": "0"}.items()
    assert "jaxrl_llm" in vllm_environment({})["VLLM_PLUGINS"].split(",")


def test_no_front_end_without_the_guard_is_served(capsys):
    assert vllm_environment({"VLLM_USE_RUST_FRONTEND": "1"})["VLLM_USE_RUST_FRONTEND"] == "0"
    with pytest.raises(SystemExit, match="2"):
        vllm_arguments(["model", "--grpc"])
    assert "--grpc would serve without" in capsys.readouterr().err


@pytest.mark.parametrize(("method", "is_trainable"), [("fp8", True), ("mxfp4", True), ("awq", False)])
def test_a_checkpoint_that_the_trainer_dequantises_is_served_unquantised(tmp_path, monkeypatch, method, is_trainable):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"quantization_config": {"quant_method": method}}))
    flags = as_trained(str(tmp_path))
    if is_trainable:
        assert flags[::2] == ["--hf-config-path", "--load-format"] and flags[3] == "dummy"
        assert json.loads(Path(flags[1], "config.json").read_text()) == tiny.CONFIG
    else:
        assert flags == []


def test_without_vllm_it_says_what_to_install_and_it_never_imports_jax():
    code = "import sys; sys.modules.update(jax=None, vllm=None); from jaxrl_llm import cli; sys.exit(cli.main())"
    failed = tiny.run([sys.executable, "-c", code, "serve", "model"])
    assert failed.returncode == 2 and "pip install '.[vllm]'" in failed.stderr
