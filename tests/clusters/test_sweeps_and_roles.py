import re

import hypothesis
import pytest
import slurm_roles
import sweeps
from hypothesis import strategies as st

from jaxrl_llm.config.loading import get_config, override
from jaxrl_llm.config.servers import Split
from jaxrl_llm.errors import UserError
from jaxrl_llm.run.checkpoints.fingerprint import CODE_KEYS, MODEL_KEYS
from tests import tiny
from tests.clusters.cluster import AWKWARD, LAUNCH

BASE = ["--config=grpo", "--config.workdir=gs://b/r/"]


def folders(*sweep):
    return [run.config.workdir for run in sweeps.expand(BASE, sweep)]


def test_a_grid_has_folders_that_depend_only_on_their_points():
    assert folders("seed=1", "seed=2", "loss.beta=0", "loss.beta=1e-2") == [
        "gs://b/r/loss.beta=0.0__seed=1",
        "gs://b/r/loss.beta=0.01__seed=1",
        "gs://b/r/loss.beta=0.0__seed=2",
        "gs://b/r/loss.beta=0.01__seed=2",
    ]
    assert folders("loss.beta=0.010", "loss.beta=3", "seed=2", "seed=5")[0] == "gs://b/r/loss.beta=0.01__seed=2"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, "mine.py:f") for key in CODE_KEYS),
        *((key, "mine.py") for key in MODEL_KEYS),
        ("agent.command", "python mine.py --root . --system " + "x" * 300),
    ],
)
def test_a_file_is_sent_whichever_key_names_it(key, value, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps, "CLONE", tmp_path)
    for name in ("mine.py", "private.py"):
        (tmp_path / name).touch()
    run = sweeps.Run(["--config=grpo"], override(get_config("grpo"), {key: value}))
    assert [str(path) for path in run.named_files()] == ["mine.py"]


def test_swept_values_arrive_intact():
    values = [AWKWARD, "a,b=c", ""]
    assert [run.config.data.eval for run in sweeps.expand(BASE, [f"data.eval={x}" for x in values])] == values


@hypothesis.given(st.lists(st.text("aA1/._=,é \n", max_size=60), unique=True))
def test_any_values_get_distinct_plain_folders(values):
    names = {sweeps.folder_name({"data.eval": value}) for value in values}
    assert len(names) == len(values) and all(re.fullmatch(r"data\.eval=[\w.+-]{0,33}", name) for name in names)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (["seed"], "KEY=VALUE"),
        (["seed=1,2"], "once for each"),
        (["sead=1", "sead=2"], "Did you mean 'seed'"),
        (["loss.beta=0.1", "loss.beta=1e-1"], "twice"),
        (["workdir=a", "workdir=b"], "can't be swept"),
        (["rollout.group_size=2", "rollout.group_size=1"], "every advantage zero"),
    ],
)
def test_a_bad_sweep_is_refused(sweep, message):
    with pytest.raises(UserError, match=message):
        folders(*sweep)


def assign(gpus, tasks=1, vllm_nodes=0, vllm_gpus=0, backend="vllm", size=1, memory=0):
    nodes = [
        slurm_roles.Node(
            f"n{n}", f"n{n}", range(n * tasks, (n + 1) * tasks), list("23456789"[:count]), range(count + 2)
        )
        for n, count in enumerate(gpus)
    ]
    rollout = {"backend": backend, "server_gpus": size, "server_memory": memory}
    [run] = sweeps.expand([*BASE, *(f"--config.rollout.{key}={value}" for key, value in rollout.items())], [])
    return nodes, *slurm_roles.assign(nodes, run, Split(vllm_nodes, vllm_gpus))


@hypothesis.settings(max_examples=80)
@hypothesis.given(
    st.lists(st.sampled_from([4, 8, 3]), min_size=1, max_size=3),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([{}, {"backend": "jax"}, {"vllm_nodes": 1}, {"vllm_gpus": 2}]),
    st.sampled_from([1, 2]),
)
def test_every_gpu_has_one_role_or_the_launch_fails(gpus, tasks, layout, size):
    try:
        nodes, trainers, servers = assign(gpus, tasks, size=size, **layout)
    except UserError:
        return
    given = [
        (r.node, gpu) for r in trainers + servers for gpu in r.command.variables["CUDA_VISIBLE_DEVICES"].split(",")
    ]
    assert sorted(given) == [(node.name, gpu) for node in nodes for gpu in node.gpus]
    assert len({role.task for role in trainers}) == len(trainers) > 0
    assert bool(servers) == ("backend" not in layout)
    assert ("//127.0.0.1:" in trainers[-1].command.words[-2]) == (bool(servers) and len(nodes) == 1)  # all hosts send


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"gpus": [1]}, "leave none to train"),
        ({"gpus": [4], "vllm_nodes": 1}, "leaves none to train"),
        ({"gpus": [4, 4], "vllm_nodes": 1, "size": 3}, "don't divide into servers"),
        ({"gpus": [1, 1], "memory": 0.3}, "a job of one task"),
        ({"gpus": [4, 2], "backend": "jax"}, "unequal shares"),
        ({"gpus": [4], "vllm_gpus": 1, "backend": "jax"}, "need rollout.backend=vllm"),
    ],
)
def test_a_layout_that_would_waste_gpus_is_refused(layout, message):
    with pytest.raises(UserError, match=message):
        assign(**layout)


def test_a_shared_gpu_is_left_to_the_trainer():
    _, [trainer], servers = assign([1], memory=0.3)
    assert (trainer.command.variables["CUDA_VISIBLE_DEVICES"], servers) == ("2", [])


@pytest.mark.wide
def test_slurms_dry_run_needs_no_slurm(stand_in):
    shape = ["--nodes=2", "--gpus-per-node=2", "--vllm-nodes=1", "--config.rollout.backend=vllm"]
    command = [LAUNCH / "slurm.sh", *BASE, *shape, "--sweep=seed=1", "--sweep=seed=2"]
    printed = tiny.run([*command, "--dry-run"], env=stand_in.env).stdout
    assert "--array=0-1" in printed and (printed.count("jaxrl_llm.train"), printed.count(" serve ")) == (2, 4)
    refused = tiny.run(command, env=stand_in.env)
    assert refused.returncode == 2 and "sbatch" in refused.stderr
