"""The parts of the vLLM sampler that need no server. tests/vllm has the rest."""

import os
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm import ServerError, UserError, cli, fit
from jaxrl_llm.models.gather import Piece
from jaxrl_llm.models.hf.config import read_architecture
from jaxrl_llm.sampling.vllm import checks, local, snapshots
from jaxrl_llm.sampling.vllm.addresses import Addresses, base_url, is_loopback
from jaxrl_llm.sampling.vllm.memory import SnapshotMemory
from jaxrl_llm.sampling.vllm.server import ServerInfo, Unsuitable
from jaxrl_llm.vllm_plugin import wire
from tests import tiny
from tests.vllm.servers import free_port, through, wait_until

LISTED = ["http://a:1", "https://b/pool", "http://[::1]:3"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_of_servers_as_people_save_it(tmp_path, encoding, newline):
    lines = ["# café", " A:1/v1/ ", "", "https://b/pool/, [::1]:3  # two", "a:1"]
    (tmp_path / "servers").write_bytes(newline.join(lines).encode(encoding))
    assert Addresses([], str(tmp_path / "servers")).current() == LISTED


def test_a_file_of_servers_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "servers").write_text("a:1", encoding="utf-16")
    with pytest.raises(UserError, match="servers as UTF-8"):
        Addresses([], str(tmp_path / "servers")).current()


def test_the_file_is_read_again_and_a_bad_or_half_written_one_drops_nothing(tmp_path, caplog):
    file = tmp_path / "servers"
    addresses = Addresses(["a:1"], str(file))
    seen = [addresses.current()]
    for text in ("b:2", "", "b:2", "b:2\nftp://c", "b:2\nftp://c", "", ""):
        file.write_text(text)
        seen.append(addresses.current())
    assert [len(urls) for urls in seen] == [1, 2, 2, 2, 2, 2, 2, 1] and caplog.text.count("line 2: 'ftp://c'") == 1


@pytest.mark.parametrize(
    "text", ["gpu-1", "a:b", "a:99999", "http://", "http://a:0", "http://a?x", "http://me:pw@a", "["]
)
def test_what_is_not_an_address(text):
    with pytest.raises(UserError, match="here") as error:
        base_url(text, "here")
    assert "pw" not in str(error.value)


@given(st.text("htps:/[]a1.v#?@ \0", max_size=16))
def test_an_address_is_refused_or_stays_as_it_was_cleaned(text):
    try:
        url = base_url(text, "here")
    except UserError as error:
        assert str(error).startswith("here: ")
    else:
        assert base_url(url, "here") == url


def test_which_addresses_are_loopback():
    assert all(is_loopback(base_url(x, "")) for x in ("localhost:1", "127.0.0.2:1", "[::1]:1", "0.0.0.0:1"))
    assert not any(is_loopback(base_url(x, "")) for x in ("gpu-1:1", "10.0.0.127:1", "[fd00::1]:1", "127.example:1"))


def test_a_server_is_refused_for_a_quantised_checkpoint_and_for_a_field_that_vllm_ignores():
    qwen = tiny.CONFIG | {"model_type": "qwen3_5_text", "architectures": None, "full_attention_interval": 2}
    same = {"instance": "", "dtype": "float32", "max_model_len": 8, "logprobs_mode": "processed_logprobs"}
    same |= {"quantization": "fp8", "kv_cache_dtype": "auto", "kv_cache_tokens": 8, "max_replies": 1}
    checks.check_info(ServerInfo(config=qwen, **same), arch := read_architecture(qwen), 8)  # it quantises what it gets
    with pytest.raises(Unsuitable, match=r"quantised checkpoint \(fp8\)"):
        checks.check_info(ServerInfo(config=qwen | {"quantization_config": {"quant_method": "fp8"}}, **same), arch, 8)
    biased = qwen | {"attention_bias": True}
    with pytest.raises(Unsuitable, match="ignores the model's attention_bias"):
        checks.check_info(ServerInfo(config=biased, **same), read_architecture(biased), 8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_snapshot_of_sharded_weights_is_the_models_file_and_outlives_them(model_folder, monkeypatch, dtype):
    monkeypatch.setattr("jaxrl_llm.models.gather._PIECE_BYTES", 2500)
    monkeypatch.setattr(snapshots, "_BUCKET_BYTES", 1000)
    model = tiny.load(model_folder, fsdp=2, tensor=2) if dtype != "float32" else tiny.load(model_folder)
    maker, made = snapshots.SnapshotMaker(), []
    maker.capture(model, 0, dtype, [0], made.append)
    negated = jax.block_until_ready(jax.jit(lambda p: jax.tree.map(lambda x: -x, p), donate_argnums=0)(model.params))
    maker.capture(model.with_params(negated), 1, dtype, [0], made.append)
    for snapshot, sign in zip(made, (1, -1), strict=True):
        frames, stored = [frame.result(30) for frame in snapshot.frames.values()], tiny.tensors(model_folder)
        assert set(snapshot.tensors) == {(name, value.shape, dtype) for name, value in stored.items()}
        expected = (sign * stored[x.name].astype(getattr(ml_dtypes, dtype, dtype)) for x in snapshot.tensors)
        assert b"".join(frame.payload for frame in frames) == b"".join(x.tobytes() for x in expected)
        assert max(frame.header.size for frame in frames) == 1000
    maker.close()


def test_each_hosts_snapshot_holds_its_part_of_the_model_and_no_more(model_folder, monkeypatch):
    monkeypatch.setattr("jaxrl_llm.models.gather._PIECE_BYTES", 2500)
    monkeypatch.setattr(snapshots, "_BUCKET_BYTES", 1000)
    model, maker, made = tiny.load(model_folder), snapshots.SnapshotMaker(), []
    for host in range(4):
        monkeypatch.setattr(snapshots.hosts, "index", lambda host=host: host)
        maker.capture(model, 0, "float32", [0, 2, 3], made.append)
    stored = tiny.tensors(model_folder)
    whole = b"".join(stored[x.name].tobytes() for x in made[0].tensors)
    kept = [b"".join(frame.result(30).payload for frame in snapshot.frames.values()) for snapshot in made]
    maker.close()
    assert b"".join(kept) == whole and kept == [whole[x.share.start : x.share.stop] for x in made]
    assert list(map(len, kept)) == pytest.approx([len(whole) / 3, 0, len(whole) / 3, len(whole) / 3], abs=1000)


@given(st.lists(st.integers(1, 2**25), min_size=1, max_size=30), st.integers(1, 40))
def test_shares_are_even_whatever_the_pieces_and_no_host_waits_for_anothers(sizes, count):
    pieces = [Piece(str(number), 0, 1, size, np.dtype("float32")) for number, size in enumerate(sizes)]
    shares = snapshots.assign_buckets(pieces, range(count))
    held = [sum(bucket.size for bucket in share) for share in shares.values()]
    assert sum(held) == sum(sizes) and max(held) <= sum(sizes) / count + 2**22
    order = snapshots.gather_order(shares.values())
    assert sorted(order) == sorted(pieces)
    assert {share[0].piece for share in shares.values()} <= set(order[: len(shares)])


def test_a_snapshots_memory_is_reused_only_once_nothing_holds_it(model_folder):
    model = tiny.load(model_folder)
    maker, made, addresses = snapshots.SnapshotMaker(), [], set()
    for version in range(12):
        maker.capture(jax.tree.map(lambda x, n=version: x + n, model), version, "float32", [0], made.append)
        addresses.add(np.asarray([frame.result(30) for frame in made[-1].frames.values()][0].payload).ctypes.data)  # noqa: RUF015
        del made[1:]
    for header, payload in (frame.result() for frame in made[0].frames.values()):
        assert wire.checksum(np.frombuffer(payload, np.uint32)) == header.checksum
    assert len(addresses) <= 5
    maker.close()


def test_snapshots_beyond_the_budget_are_not_in_the_hosts_memory():
    room, bucket = SnapshotMemory(2**22), np.arange(2**18, dtype=np.uint32)
    tracemalloc.start()
    try:
        kept = [room.keep(n, bucket + n) for n in range(32)]
        assert 2**22 <= tracemalloc.get_traced_memory()[1] < 2**22 + 3 * bucket.nbytes
    finally:
        tracemalloc.stop()
    room.close()
    assert all(np.array_equal(values, bucket + n) for n, values in enumerate(kept))


def test_a_shared_gpu_is_split_by_fractions(monkeypatch):
    environment = {"CUDA_VISIBLE_DEVICES": "3"}
    monkeypatch.setattr("os.environ", environment)
    with pytest.raises(UserError, match=r"share them with rollout\.server_memory"):
        local.reserve_gpus(2)
    jax.devices()
    with pytest.raises(UserError, match=r"XLA_CLIENT_MEM_FRACTION=0\.6"):
        local.reserve_gpus(1, 0.3)
    monkeypatch.setattr(local.xla_bridge, "backends_are_initialized", lambda: False)
    assert local.reserve_gpus(1, 0.3) == ["3"] and environment["XLA_CLIENT_MEM_FRACTION"] == "0.6"
    assert local.reserve_gpus(1, 0.3) == ["3"]  # a notebook's second call
    with pytest.raises(UserError, match=r"leaves JAX 0\.4 of a GPU"):
        local.reserve_gpus(1, 0.5)


def test_a_version_is_kept_while_it_has_work():
    def add(version):
        versions.add(snapshots.Snapshot(version, "float32", [], [0], range(0), {}, None))

    versions = snapshots.Versions()
    add(0)
    with versions.using(0):
        for version in (1, 2, 3):
            add(version)
        assert (versions.oldest, versions.after(None).version, versions.after(0).version) == (0, 0, 1)
    assert versions.oldest == versions.after(None).version == versions.after(0).version == 3
    assert versions.after(3) is None


def test_no_server_at_the_start_is_an_outage(config):
    url, start = f"http://127.0.0.1:{free_port()}", time.monotonic()
    with pytest.raises(ServerError, match=f"(?s)No vLLM server has worked for 1 s.*{url}: Cannot connect"):
        fit(through(config, url, rollout__wait_seconds=1.0))
    assert time.monotonic() - start < 60


@pytest.mark.parametrize(
    ("command", "key", "value"),
    [
        ("train", "rollout.temperature", 2.5),
        ("train", "rollout.temperature", 0.005),
        ("train", "eval.temperature", 0.005),
        ("generate", "eval.temperature", 3),
    ],
)
def test_a_temperature_that_vllm_would_not_use_is_refused(model_folder, tmp_path, capsys, command, key, value):
    settings = {"rollout.backend": "vllm", "rollout.server_python": "absent", key: value}
    assert cli.main([command, *tiny.command(model_folder, tmp_path, **settings)[3:]]) == 2
    assert f"{key}={value}: vLLM samples only from 0.01 to 2." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("visible", "count", "own", "theirs"), [("2,3", 1, "0", ["3"]), ("0,1,2,5", 2, "0,1", ["2", "5"])]
)
def test_each_visible_gpu_gets_one_role(monkeypatch, visible, count, own, theirs):
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert local.reserve_gpus(count) == theirs and settings == {"jax_cuda_visible_devices": own}
    with pytest.raises(UserError, match="leaves none to train on"):
        local.reserve_gpus(5)


def test_a_local_server_that_cant_start_says_why(config, tmp_path):
    with pytest.raises(UserError, match="absent is not a Python with vLLM"):
        fit(through(config, rollout__server_python="absent"))
    broken = tmp_path / "python"
    broken.write_text('#!/bin/sh\n[ "$1" = -c ] || { echo "ValueError: no room for $*"; exit 3; }\n')
    broken.chmod(0o755)
    through(config, rollout__server_python=str(broken), rollout__server_flags="--seed '$(1)'")
    for _ in range(2):
        with pytest.raises(ServerError, match=r"(?s)status 3.*vllm\.log.*no room .*-len 72 --seed \$\(1\)") as failed:
            fit(config)
    assert str(failed.value).count("no room") == 1 and (tmp_path / "run/vllm.log").read_text().count("no room") == 2


@pytest.mark.parametrize("ending", ["terminate", "parent"])
def test_the_guard_ends_every_process_of_its_command(ending):
    guard, stubborn = Path(local.__file__).with_name("guard.py"), "(trap '' TERM; sleep 300) & sleep 300"
    script = '"$0" "$1" $$ sh -c "$2" & wait'
    with subprocess.Popen(["sh", "-c", script, sys.executable, guard, stubborn], env=os.environ) as parent:
        wait_until(lambda: [p.name() for p in psutil.Process(parent.pid).children(recursive=True)].count("sleep") == 2)
        processes = psutil.Process(parent.pid).children(recursive=True)
        processes[0].terminate() if ending == "terminate" else parent.kill()
    wait_until(lambda: not any(map(tiny.is_alive, processes)), 30)
