"""What goes into report.html. tests/notebooks/test_browser.py checks what a browser makes of it."""

import itertools
import sys
import types
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import pytest

import jaxrl_llm
from jaxrl_llm import cli, storage
from jaxrl_llm.report import completions, curves, live
from jaxrl_llm.report.live import LiveReport
from jaxrl_llm.report.page import read_run
from tests import tiny
from tests.report.runs import embedded, episode, lines, write_run


def curve_of(values):
    text = lines({"step": step, "x": value} for step, value in enumerate(values, 1))
    return curves.curve(curves.read_series(text.encode())["x"])


def test_a_short_series_is_kept_as_it_is():
    assert curve_of([0.5, None, float("inf"), 3]) == {"points": [[1, 0.5], [2, None], [3, None], [4, 3]], "latest": 3}


@hypothesis.given(st.lists(st.none() | st.integers(-999, 999), min_size=1, max_size=40), st.integers(1, 50))
def test_merged_points_cover_every_step_and_keep_extremes_and_nulls(pattern, repeats):
    values = pattern * repeats
    points, covered = curve_of(values)["points"], []
    for first, mean, *rest in points:
        last, low, high, nulls = rest or (first, mean, mean, mean is None)
        finite = [value for value in values[first - 1 : last] if value is not None]
        assert (low, high, nulls) == (
            min(finite, default=None),
            max(finite, default=None),
            last - first + 1 - len(finite),
        )
        assert mean == (pytest.approx(sum(finite) / len(finite), rel=1e-5) if finite else None)
        covered += range(first, last + 1)
    assert covered == list(range(1, len(values) + 1)) and len(points) <= curves.MAX_POINTS


def test_lines_that_are_no_step_are_passed_over():
    text = b'{"step": 1, "x": 2, "y": "text"}\n[1]\n{"x": 9}\n\xff\xfe\x00\n\n{"step": 2, "x": 3}\n{"step": 3, "x'
    series = curves.read_series(text)
    assert list(series) == ["x"] and series["x"].values.tolist() == [2, 3]


@pytest.mark.parametrize(("lag", "evaluation"), [(0, {"eval": 7}), (1, {})])
def test_the_parts_add_up_to_the_time_taken(tmp_path, lag, evaluation):
    steps = [{"step": n, "time/step": t, "time/rollout": 1, "time/train": t - 1.5} for n, t in enumerate([9, 2, 4], 1)]
    run = write_run(tmp_path / "run", [{"step": 0, "time/eval": 7}, *steps], rollout={"max_lag": lag})
    parts = {"rollout": 3, "train": 10.5, "other": 1.5} | evaluation
    assert read_run(run, "run")["time"] == {"parts": parts, "first_step": 9, "median_step": 4}


def test_completions_span_the_run_and_are_bounded(tmp_path):
    long = "start" + "x" * 5000 + "answer"
    big = [episode(group, reward=n or None, completion=long) for group in range(6) for n in range(40)]
    run = write_run(tmp_path / "run", rollouts={step: [episode()] for step in range(1, 51)} | {1_000_000: big})
    shown = read_run(run, "run")["completions"]
    assert [step["step"] for step in shown] == [1, 11, 21, 31, 41, 1_000_000]
    groups = shown[-1]["groups"]
    assert [(group["size"], len(group["replies"]), group["cut_short"]) for group in groups] == [(40, 16, False)] * 4
    best, *_, worst = groups[0]["replies"]
    assert (best["reward"], worst["reward"]) == (39, None)
    assert best["text"].startswith("start") and best["text"].endswith("answer") and len(best["text"]) < 1300


@pytest.mark.parametrize("cause", ["killed", "huge"])
def test_a_group_that_is_not_read_to_its_end_says_so(tmp_path, monkeypatch, cause):
    episodes = [episode(n // 2) for n in range(4)]
    run = write_run(tmp_path / "run", rollouts={1: episodes, 2: []})
    if cause == "killed":
        (run / "rollouts/step-000001.jsonl").write_text(lines(episodes)[:-9])
    else:
        monkeypatch.setattr(completions, "BYTES_READ", len(lines(episodes[:3])))
    (step,) = read_run(run, "run")["completions"]
    assert [(group["size"], group["cut_short"]) for group in step["groups"]] == [(2, False), (1, True)]


def test_the_command_does_not_import_jax(tmp_path):
    run = write_run(tmp_path / "run", [{"step": 1, "loss": 2.0}])
    code = "import sys; from jaxrl_llm import cli; print(cli.main(['report', '.']), 'jax' in sys.modules)"
    assert tiny.run([sys.executable, "-c", code], cwd=run).stdout.endswith("0 False\n")
    assert [(run["name"], run["step"]) for run in embedded(run / "report.html")] == [("run", 1)]


def test_a_run_at_a_url_gets_the_same_page(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    run = write_run(tmp_path / "run", [{"step": 1, "loss": 2.0}], {1: [episode()]})
    expected = read_run(run, "run")
    storage.upload(run, storage.locate(url))
    for _ in range(2):
        assert cli.main(["report", url]) == 0
    assert embedded(storage.locate(url) / "report.html") == [expected] and expected["completions"]


def test_runs_of_one_name_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(write_run(tmp_path / "a/run").parents[1])
    write_run(tmp_path / "b/run")
    for _ in range(2):  # a report replaces a report
        assert cli.main(["report", "a/run/", "b/run", "./a/run"]) == 0
    assert [run["name"] for run in embedded(tmp_path / "report.html")] == ["a/run", "b/run"]


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        ("absent", None, "absent does not exist"),
        ("run .", None, "has no config.json"),
        ("run", "{", "config.json is not JSON"),
        ("run", '{"model_type": "llama"}', "is not a run's config"),
        ("run", '{"format_version": 99}', "has format version 99"),
        ("run --output run/metrics.jsonl", None, "exists, and is not a report"),
        ("run --output run", None, "Can't write run: Is a directory"),
        ("run --output absent/report.html", None, "Can't write absent/report.html: No such file or directory\n"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(tmp_path, monkeypatch, capsys, flags, config, message):
    monkeypatch.chdir(tmp_path)
    run = write_run(tmp_path / "run", [{"step": 1, "loss": 2.0}])
    if config:
        (run / "config.json").write_text(config)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert cli.main(["report", *flags.split()]) == 2 and message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_the_page_follows_a_real_run(config, tmp_path):
    page, seen = tmp_path / "run/report.html", []

    def watch(step, _):
        if step == 2:
            seen.append(embedded(page)[0]["step"])

    result = jaxrl_llm.fit(config, loggers=[types.SimpleNamespace(log=watch, close=lambda: None)])
    (run,) = embedded(page)
    assert seen == [1] and run["step"] == 2 and run["curves"].keys() == result.metrics[-1].keys() - {"step"}
    assert run["curves"]["reward/mean"]["latest"] == pytest.approx(result.metrics[-1]["reward/mean"], rel=1e-5)
    shown = [reply["text"] for group in run["completions"][-1]["groups"] for reply in group["replies"]]
    assert sorted(shown) == sorted(episode["completion"] for episode in tiny.rollouts(result.workdir, 2))


def test_a_run_leaves_a_users_own_files_of_the_reports_names(config, tmp_path, caplog):
    jaxrl_llm.fit(tiny.change(config, steps=0))
    for name in (names := ["report.html", "report.html.partial", "config.json.partial"]):
        (tmp_path / "run" / name).write_text("mine")
    result = jaxrl_llm.fit(config)
    assert [(result.workdir / name).read_text() for name in names] == ["mine"] * 3 and "not a report" in caplog.text


def test_a_slow_disk_costs_a_hundredth_of_the_run(tmp_path, monkeypatch):
    now, writes = [0.0], itertools.count()

    def slow_replace(path, text):
        now[0] += 3
        next(writes)

    monkeypatch.setattr("jaxrl_llm.report.live.time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(storage, "replace", slow_replace)
    monkeypatch.setattr(live, "_write_in_child", live._write)  # a child would have the real disk
    report = LiveReport(write_run(tmp_path / "run"))
    for _ in range(6000):
        now[0] += 1
        report.refresh()
    assert 3 * next(writes) / now[0] == pytest.approx(0.01, rel=0.1)


def test_later_pages_are_built_outside_the_trainer(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(live, "_SHARE_OF_TIME", 2.0)
    monkeypatch.setattr(live, "_MIN_SECONDS_APART", 0.0)
    report = LiveReport(run := write_run(Path("a rün")))
    report.refresh()
    first = embedded(run / "report.html")
    (run / "report.html").unlink()
    monkeypatch.setattr(live, "read_run", None)
    report.refresh()
    assert embedded(run / "report.html") == first and not caplog.text


def test_a_folder_that_only_the_trainer_can_reach_gets_later_pages_too(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(live, "_SHARE_OF_TIME", 2.0)
    monkeypatch.setattr(live, "_MIN_SECONDS_APART", 0.0)
    storage.upload(write_run(tmp_path / "run"), run := storage.locate(f"memory://{tmp_path.name}/run"))
    report = LiveReport(run)
    report.refresh()
    (run / "report.html").unlink()
    report.refresh()
    assert embedded(run / "report.html")[0]["name"] == "run" and not caplog.text


def test_a_failed_write_warns_once_and_is_tried_again(tmp_path, caplog):
    report = LiveReport(tmp_path / "run")
    report.refresh()
    report.write()
    assert caplog.text.count("report.html was not updated") == 1
    page = write_run(tmp_path / "run") / "report.html"
    report.write()
    assert embedded(page)[0]["name"] == "run"
