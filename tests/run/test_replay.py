"""`jaxrl-llm replay`. A run's own log and checkpoints are what it has to match, and for a change, a fork."""

import json
import shutil

import numpy as np
import pytest

from jaxrl_llm import cli, fit
from jaxrl_llm.run import recorded
from tests import episodes, offline, tiny
from tests.endpoint import tiny_agent

SGD = {"optimizer__name": "sgd", "optimizer__learning_rate": 0.1, "optimizer__clip_norm": 0.0}
KL_TARGET = {"loss__beta": 0.1, "loss__kl_target": 0.01, "loss__kl_horizon": 32, "critic__learning_rate": 0.01}
HINTED = {"teacher__name": "policy", "teacher__hint": '{{"key": "sun"}}'}  # not a secret, though it looks so
CASES = {
    "minibatches": ("grpo", {"batch__minibatches": 2, "batch__epochs": 2, "loss__beta": 0.1}),
    "lag": ("grpo", {"rollout__max_lag": 1, "rollout__top_k": 20, "rollout__temperature": 0.7}),
    "refills": ("grpo", {"rollout__max_refills": 2, "reward__functions": "tests.run.test_replay:seldom"}),
    "episodes": ("grpo", episodes.SETTINGS),
    "agent": ("grpo", tiny_agent.SETTINGS),
    "lora": ("grpo", offline.LORA | {"loss__beta": 0.1}),
    "bfloat16": ("grpo", {"model__dtype": "bfloat16", "mesh__fsdp": 2, "mesh__tensor": 2}),
    "ppo": ("ppo", KL_TARGET | {"batch__minibatches": 2}),
    "ppo_episodes": ("ppo", episodes.SETTINGS),
    "ppo_apart": ("ppo", {"critic__devices": 2}),
    "stabilisers": ("grpo", {"loss__score_centering": 4, "loss__advantage": "gdpo", "rollout__curriculum": 4}),
    "teacher": ("grpo", HINTED | {"loss__advantage": "none", "reward__functions": ""}),
    "online_dpo": ("online_dpo", {}),
    "dpo_lora": ("dpo", offline.LORA),
} | {method: (method, {}) for method in ("sft", "kto", "distill", "reward_model")}


def seldom(completion_ids, **_):
    return [float(x > 0.8) for x in tiny.checksum(completion_ids)]


def by_row(rewards, rows):
    return (rewards - rewards.mean(-1, keepdims=True)) * np.array([[len(row["notes"])] for row in rows])


@pytest.fixture
def replay(capsys):
    def run(folder, step, *flags, status=0):
        capsys.readouterr()
        assert cli.main(["replay", f"{folder}/{step}", "--json", *map(str, flags)]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    config = tiny.config(model_folder, tmp_path_factory.mktemp("run"), steps=3, checkpoint__every=1, **SGD)
    return fit(config), config


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def assert_exact(found):
    assert found["replayed"] == found["logged"] and found["replayed"]["grad_norm"] > 0 and not found["strayed_at"]
    assert found["checkpoint"] == {"is_same": True, "largest_difference": 0} and found["updates"]["policy"]["norm"] > 0


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.wide
@pytest.mark.parametrize("case", CASES)
def test_an_unchanged_replay_is_the_step_bit_for_bit(case, replay, model_folder, other_model, tmp_path):
    """Step 2 is reached from the start model, and step 4 from a checkpoint."""
    method, changes = CASES[case]
    rows = {"data__train": write_rows(tmp_path / "rows.jsonl", offline.rows(method))}
    options = rows | {"steps": 4, "checkpoint__every": 2} | changes
    folder = fit(offline.config(method, model_folder, tmp_path / "run", other_model, **options)).workdir
    before = contents(folder)
    for step in (2, 4):
        assert_exact(found := replay(folder, step))
        assert found["from"] == step - 2 and ("critic" in found["updates"]) == (method == "ppo")
    assert contents(folder) == before


def test_a_step_is_repeated_without_a_checkpoint_before_it(run, replay):
    assert_exact(replay(run[0].workdir, 2))


@pytest.mark.wide
def test_a_changed_replay_is_the_step_that_a_fork_takes(run, replay, tmp_path):
    result, config = run
    before, change = contents(result.workdir), {"loss.beta": 0.5, "loss.reduction": "sequence"}
    flags = [f"--config.{key}={value}" for key, value in change.items()]
    assert_exact(found := replay(result.workdir, 3, *flags, "--output", tmp_path / "replayed"))
    assert contents(result.workdir) == before and found["from"] == 2 and found["changes"] == change

    keys = {"workdir": str(tmp_path / "fork"), "checkpoint.fork": f"{result.workdir}/2"}
    fork = fit(tiny.change(config.copy_and_resolve_references(), **change | keys))
    assert all(found["changed"][name] == fork.metrics[-1][name] for name in ("loss", "grad_norm", "kl"))
    assert tiny.same_weights(tmp_path / "replayed", fork.export) and found["changed"]["kl"] > 0

    update, (old, new) = found["updates"]["policy"], map(tiny.tensors, (result.export, fork.export))
    assert update["distance"] == pytest.approx(np.sqrt(sum(np.square(old[k] - new[k]).sum() for k in old)), rel=1e-4)
    a, b = (0.1 * found[side]["grad_norm"] for side in ("replayed", "changed"))  # plain SGD's
    assert [update["norm"], update["changed_norm"]] == pytest.approx([a, b], rel=1e-3)
    assert update["cosine"] == pytest.approx((a**2 + b**2 - update["distance"] ** 2) / (2 * a * b), abs=1e-3)
    assert_exact(replay(fork.workdir, 3))


@pytest.mark.wide
def test_other_rollouts_show_as_a_difference(run, tmp_path, capsys):
    folder = shutil.copytree(run[0].workdir, tmp_path / "run")
    lines = tiny.rollouts(folder, 1)
    write_rows(folder / "rollouts/step-000001.jsonl", [lines[0] | {"reward": 9.0}, *lines[1:]])
    assert cli.main(["replay", f"{folder}/2"]) == 0
    printed = capsys.readouterr().out
    assert "first differed from the log at step 1" in printed and "differ from those of checkpoint 2 by" in printed
    assert "grad_norm" in printed.partition("These differ from the log:")[2]


@pytest.mark.parametrize(
    ("step", "flags", "lines", "message"),
    [
        (4, [], None, "has trained steps 1 to 3, and not step 4"),
        ("best", [], None, "takes RUN/STEP"),
        (2, ["--catch-up=0"], None, "step 1, which were not kept; the saved steps there are: 2, 3. To get there from"),
        (2, [], 0, "The rollouts of step 1 were not kept"),
        (2, [], 4, "has 4 of the step's 16 episodes"),
        (3, ["--config.seed=1"], None, "can change the loss keys, and not seed"),
        (3, ["--config.loss.betta=1"], None, "loss.beta"),
        (3, ["--config.model.name=OTHER"], None, "the weights of model.name are not those of the run"),
    ],
)
def test_what_is_missing_is_named(run, replay, other_model, tmp_path, step, flags, lines, message):
    folder = shutil.copytree(run[0].workdir, tmp_path / "run")
    if lines is not None:
        path = folder / "rollouts/step-000001.jsonl"
        write_rows(path, tiny.rollouts(folder)[:lines]) if lines else path.unlink()
    assert message in replay(folder, step, *(x.replace("OTHER", str(other_model)) for x in flags), status=2)


@pytest.mark.wide
@pytest.mark.parametrize("is_given", [False, True])
def test_code_runs_only_when_asked_and_gets_whole_rows(is_given, config, replay, tmp_path):
    name = "tests.run.test_replay:by_row"
    rows = [{"prompt": f"{n} and", "notes": ["x"] * n} for n in range(1, 9)]
    tiny.change(config, data__train=write_rows(tmp_path / "rows.jsonl", rows))
    folder = (fit(config, advantage=by_row) if is_given else fit(tiny.change(config, loss__advantage=name))).workdir
    flag = f"--config.loss.advantage={name}" if is_given else "--run-code"
    assert flag.partition("=")[0] in replay(folder, 2, status=2)
    assert_exact(replay(folder, 2, flag))
    write_rows(tmp_path / "rows.jsonl", rows[1:])
    assert "the rows of data.train are not those of the run" in replay(folder, 2, flag, status=2)


@pytest.mark.wide
@pytest.mark.parametrize(("method", "change"), [("grpo", "type=ppo"), ("ppo", "type=grpo"), ("dpo", "type=ipo")])
def test_a_change_may_be_to_another_loss(method, change, replay, model_folder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", offline.rows(method))
    folder = fit(offline.config(method, model_folder, tmp_path / "run", data__train=rows)).workdir
    assert_exact(found := replay(folder, 2, f"--config.loss.{change}"))
    assert found["updates"]["policy"]["distance"] > 0 and ("critic/loss" in found["changed"]) == ("ppo" in change)
    assert method == "dpo" or "loss.advantage" in found["changes"]  # which follows the type


def test_a_changed_hint_is_checked_and_a_recorded_server_is_not_trusted(run, replay, monkeypatch):
    folder, located = run[0].workdir, recorded._located
    teacher = {"teacher.name": "policy", "teacher.hint": "sun"}
    monkeypatch.setattr(recorded, "_located", lambda *given: located(*given) | teacher)
    assert "teacher.hint names `secrte`" in replay(folder, 2, "--config.teacher.hint={secrte}", status=2)
    teacher["teacher.name"] = "http://127.0.0.1:1"
    assert "If you trust that server" in replay(folder, 2, status=2)
