import subprocess
import sys

import pytest

from jaxrl_llm import cli, get_config
from jaxrl_llm.config.loading import bundled_configs
from jaxrl_llm.config.schema import SCHEMA
from jaxrl_llm.data.tasks import TASKS
from jaxrl_llm.models import weights
from tests import matrix, tiny


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimiser__learning_rate": 1}, "Did you mean 'optimizer.learning_rate'"),
        ({"rollout__group_size": 1}, "rollout.group_size=1"),
        ({"data__train": "empty.jsonl"}, "data.train: empty.jsonl is empty"),
        ({"data__eval": "empty.jsonl"}, "data.eval: empty.jsonl is empty"),
        ({"data__train": "bad.jsonl"}, "bad.jsonl, line 2: `prompt`"),
        ({"data__train": "absent.jsonl"}, "can't read 'absent.jsonl'"),
        ({"data__max_prompt_tokens": 5}, "data.max_prompt_tokens=5"),
        ({"reward__functions": "mine.py:rewrd"}, "no function 'rewrd'. Did you mean 'reward'"),
        ({"reward__functions": "absent.py:reward"}, "no file absent.py"),
        ({"reward__functions": "gsm8"}, "Did you mean 'gsm8k'"),
        ({"reward__functions": ""}, "reward.functions is empty"),
        ({"reward__weights": "1,2"}, "2 weights for 1"),
        ({"model__name": "./gpt2"}, "model_type 'gpt2' is not supported"),
        ({"model__name": "./absent"}, "absent"),
        ({"mesh__data": 3}, "mesh.data=3"),
        ({"mesh__tensor": 4}, "mesh.tensor=4 must divide"),
        ({"log__loggers": "tensorbord"}, "Did you mean 'tensorboard'"),
        ({"checkpoint__keep_best": True}, "no evaluation set"),
        ({"rollout__backend": "vllm", "rollout__urls": "gpu-1"}, "rollout.urls: 'gpu-1' is not a server's address"),
        ({"rollout__server_flags": "--seed '1"}, "rollout.server_flags should be words"),
        ({"rollout__backend": "vllm", "rollout__logits_processor": "mine.py:reward"}, "vLLM can't run a logits"),
        ({"rollout__logits_processor": "mine.py:reward"}, "a pure JAX function of (logits, previous_token, position)"),
        ({"rollout__stop": '["a", ""]'}, "rollout.stop should be a string, or a list"),
        ({"workdir": "mine.py"}, "workdir: can't use"),
    ],
    ids=str,
)
def test_a_mistake_exits_2_before_any_weights_are_loaded(model_folder, tmp_path, monkeypatch, capsys, changes, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(weights, "load_weights", None)
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": 17}\n')
    (tmp_path / "mine.py").write_text("def reward(): pass")
    tiny.write_model(tmp_path / "gpt2", model_type="gpt2")
    assert cli.main(["train", *tiny.command(model_folder, **{"workdir": "run"} | changes)[3:]]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_process_exits_2_without_a_traceback():
    failed = tiny.run([sys.executable, "-m", "jaxrl_llm.train", "--config=grpo", "--config.stpes=3"])
    assert (failed.returncode, failed.stdout) == (2, "")
    assert failed.stderr == "error: Unknown config key 'stpes'. Did you mean 'steps'? --help lists the keys.\n"


def test_help_shows_every_key_with_the_configs_value(capsys):
    assert cli.main(["train", "--config=rloo", "--help"]) == 0
    text = capsys.readouterr().out
    assert all(f"--config.{name}=" in text for name in SCHEMA) and "--config.loss.advantage=leave_one_out" in text


def test_importing_the_package_and_its_rewards_does_not_import_jax():
    code = "import sys, jaxrl_llm; jaxrl_llm.rewards.get('gsm8k'); print('jax' in sys.modules)"
    assert tiny.run([sys.executable, "-c", code]).stdout == "False\n"


@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--config.stpes=1", 2), ("--config.steps=-1", 2)])
def test_help_and_config_errors_do_not_wait_for_jax(flag, status):
    code = "import sys; sys.modules['jax'] = None; from jaxrl_llm import cli; sys.exit(cli.main())"
    assert tiny.run([sys.executable, "-c", code, "train", "--config=grpo", flag]).returncode == status


SMALL_CONFIGS = [name for name in bundled_configs() if not name.endswith(("_h100", "_v5e"))]  # tests/sizing: the rest


@pytest.mark.parametrize("name", matrix.cases(SMALL_CONFIGS, narrow=["grpo", "dpo"]))
def test_every_bundled_config_takes_a_step_on_a_tiny_model(name, model_folder, tmp_path):
    small = [f"--config.{k}={v}" for k, v in tiny.SETTINGS.items() if k.startswith(("batch", "rollout", "data.max"))]
    bundled = get_config(name)
    data = ["--config.data.eval=auto", "--config.eval.max_rows=4"]
    data += ["--config.data.train=largest"] * (bundled.data.train not in TASKS)
    data += [f"--config.teacher.name={model_folder}"] * bool(bundled.teacher.name)
    if bundled.env.name or bundled.env.tools or bundled.agent.function:  # their prompts are long in the tiny vocabulary
        small += ["--config.data.max_prompt_tokens=640", "--config.batch.micro_tokens=768"]
    run = [
        f"--config={name}",
        "--config.steps=1",
        f"--config.model.name={model_folder}",
        f"--config.workdir={tmp_path}",
    ]
    assert cli.main(["train", *run, *small, *data]) == 0
    assert [line["step"] for line in tiny.read_lines(tmp_path / "metrics.jsonl")] == [0, 1]


def test_a_failed_command_exits_though_a_thread_never_ends():
    program = """if True:
        import threading, time, jaxrl_llm.background, jaxrl_llm.cli
        jaxrl_llm.background._EXIT_SECONDS = 0.2
        threading.Thread(target=time.sleep, args=[3600]).start()
        jaxrl_llm.cli.run()"""
    assert subprocess.run([sys.executable, "-c", program, "train"], capture_output=True, timeout=60).returncode == 2
