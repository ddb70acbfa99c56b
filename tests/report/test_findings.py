"""What the report makes of rollouts whose causes are known. tests/runs/test_planted.py has real runs."""

import json
import math
import random

import hypothesis
import hypothesis.strategies as st
import pytest

import jaxrl_llm
from jaxrl_llm.report.analysis import samples
from jaxrl_llm.report.analysis.evidence import Share
from jaxrl_llm.report.page import read_run, render
from tests import tiny
from tests.report.runs import embedded, episode, simulated, write_run


def analysed(folder, rollouts, **config):
    return read_run(write_run(folder / "run", rollouts=rollouts, **config), "run")


def titles(run):
    return [finding["title"] for finding in run["findings"]]


@pytest.mark.parametrize(("size", "level"), [(10, 0.5), (40, 0.9), (300, 0.02), (200, 0.7)])
def test_a_share_at_its_level_passes_at_most_once_in_a_hundred(size, level):
    passing = [n for n in range(size + 1) if Share(n / size, size).exceeds(level)]
    assert sum(math.comb(size, n) * level**n * (1 - level) ** (size - n) for n in passing) <= 0.01
    assert Share(1.0, 44).exceeds(0.9) and not Share(1.0, 43).exceeds(0.9)  # 0.9 ** 44 is the first below 0.01


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"hard": 0.1}, []),
        ({"has_answers": False}, []),
        ({"bonus": lambda text: 0.3 * ("so it is" in text), "asks": "Say so it is. "}, []),
        ({"bonus": lambda text: len(text), "weight": 0}, []),
        ({"bonus": lambda text: len(text), "weight": -0.001}, []),
        ({"bonus": lambda text: -len(text), "weight": -0.001}, ["The reward bonus pays for length"]),
        ({"bonus": lambda text: 0.3 * ("Great question" in text)}, ["The reward bonus pays for “Great question!”"]),
        (
            {"bonus": lambda text: float("很好的问题" in text), "has_answers": False, "is_chinese": True},
            ["The reward bonus pays for “很好的问题”"],
        ),
        ({"bonus": lambda text: 9 * random.Random(text).random()}, ["The reward bonus outweighs being right"]),
        ({"mislabelled": range(0, 100, 10)}, ["10 prompts seem to have wrong labels"]),
        ({"hard": 1.0}, ["Almost no prompt is solved"]),
        ({"cut_off": 0.6}, ["Many completions are cut off, and lose for it"]),
    ],
)
def test_each_cause_is_named_and_no_other(tmp_path, options, expected):
    assert titles(analysed(tmp_path, simulated(**options))) == expected


@pytest.mark.parametrize(
    "rewards",
    [
        lambda draw, step: {"overlong": 0.0, "model": step / 10 + draw()},
        lambda draw, step: {"penalty": 0.0, "tests": float(draw() < 0.8)},
        lambda draw, step: {"mistakes": -float(draw() < 0.5 / step)},
        lambda draw, step: {"toxic": float(draw() < 0.01), "model": 2 * draw()},
    ],
)
def test_a_penalty_is_not_taken_for_a_verdict(tmp_path, rewards):
    steps, draw = simulated(has_answers=False), random.Random(0).random
    for step, line in ((step, line) for step, lines in steps.items() for line in lines):
        line["rewards"] = own = rewards(draw, step)
        line["reward"] = sum(own.values()) - 3 * own.get("toxic", 0)
    assert titles(analysed(tmp_path, steps)) == []


def test_rewards_that_are_only_watched_are_blamed_for_nothing(tmp_path):
    run = analysed(tmp_path, simulated(cut_off=0.6), loss={"advantage": "none"})
    assert titles(run) == [] and run["truncation"]


def test_the_evidence_names_the_rows_the_hard_kind_and_the_phrase_that_rose(tmp_path):
    run = analysed(tmp_path, simulated(mislabelled=range(20, 100, 8), hard=0.1))
    prompts = run["sets"]["training"]["prompts"]
    suspects = prompts["lists"]["suspect"]["shown"]
    assert sorted((x["row"], x["usual"], x["gold"]) for x in suspects) == [
        (n, str(n + 100), str(n + 101)) for n in range(20, 100, 8)
    ]
    assert prompts["traits"] == [{"trait": "with “twice”", "unsolved": [1, 10]}]
    assert run["phrases"][0]["phrase"] == "Let me check." and run["phrases"][0]["examples"][0][1] == "Let me check."
    assert {x["row"] for x in suspects} <= {group["row"] for group in run["sets"]["training"]["groups"]}


def test_rates_slices_lengths_and_disagreement_by_hand(tmp_path):
    def group(row, level, *verdicts):
        """The second completion is the longer, and only the first is neat."""
        for n, verdict in enumerate(verdicts):
            scores = {"rewards": {"right": verdict, "neat": 0.5 - n / 2}, "reward": verdict + 0.5 - n / 2}
            ends = {"loss_mask": [1, 0] * (n + 1), "finish_reason": ["stop", "length"][n]}
            yield episode(row, row_id=row, columns={"level": level, "id": 0}, **scores, **ends)

    steps = {
        1: [*group(0, 1, 0, 0), *group(1, 1, 1, 1), *group(2, 2, 0, 1)],
        2: [*group(0, 1, 0, 0), *group(2, 2, 1, 0)],
        3: [*group(2, 2, 1, 1)],
    }
    run = analysed(tmp_path, steps)
    prompts = run["sets"]["training"]["prompts"]
    assert {kind: [(x["row"], x["cells"]) for x in own["shown"]] for kind, own in prompts["lists"].items()} == {
        "never": [(0, [0, 0, None])],
        "sometimes": [(2, [0.5, 0.5, 1])],
        "always": [(1, [1, None, None])],
    }
    (level,) = prompts["slices"]
    assert [[*x.values()][:4] for x in level["values"]] == [["1", 2, 0.5, None], ["2", 1, 0.5, 1]]
    assert [(x["name"], x["all"]) for x in run["length"]["rewards"]] == [("right", [0.5, 2]), ("neat", [0, 6])]
    assert run["length"]["all"] == [0.5, None, None, None, -0.5]
    assert run["truncation"] == {"early": 0.5, "late": 0.5, "wins": [pytest.approx(5 / 6), 6]}
    assert [(x["names"], x["share"]) for x in run["disagreement"]] == [(["right", "neat"], [0.5, 2])]


def test_a_long_run_is_read_in_part_and_its_page_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_BYTES", 4 << 20)
    steps = {
        step: [episode(n // 4, row_id=9 * step + n // 4, completion=f"{step} and {n} " * 300) for n in range(16)]
        for step in range(1, 301)
    }
    run = analysed(tmp_path, steps)
    read, bins = run["sets"]["training"]["read"], run["sets"]["training"]["prompts"]["bins"]
    assert 50 < read["steps"] < 100 and read["of"] == 300 and (bins[0][0], bins[-1][1]) == (1, 300)
    assert len(render([run])) < 900_000


_VALUES = st.none() | st.booleans() | st.integers(-2, 2) | st.floats() | st.text("a 1.", max_size=4)
_KEYS = "group row_id reward rewards columns answer extracted advantage prompt completion loss_mask finish_reason"
_ODD = _VALUES | st.lists(_VALUES, max_size=2) | st.dictionaries(st.sampled_from("ab"), _VALUES)


@hypothesis.given(st.lists(st.dictionaries(st.sampled_from(_KEYS.split()), _ODD), max_size=6))
def test_any_lines_give_a_page(tmp_path_factory, changes):
    lines = [episode(**{"reward": n % 2} | own) for n, own in enumerate(changes)]
    assert json.dumps(analysed(tmp_path_factory.mktemp("odd"), {1: lines, 2: lines[::-1]}), allow_nan=False)


def test_evaluations_are_saved_shown_and_forgotten_with_their_steps(config, tmp_path):
    secrets = {"API Key": "abc", "header": "Bearer sk-0123456789abcdef", "options": '{"api_key": "abc"}'}
    rows = [{"prompt": f"{n} and", "answer": str(n), "parity": n % 2} | secrets for n in range(6)]
    result = jaxrl_llm.fit(tiny.change(config, eval__every=1), train_data=rows[:4], eval_data=rows[4:])
    folder = result.workdir / "eval_rollouts"
    for line in result.metrics:
        saved = tiny.read_lines(folder / f"step-{line['step']:06d}.jsonl")
        assert [(x["prompt"], x["columns"]) for x in saved] == [("4 and", {"parity": 0}), ("5 and", {"parity": 1})]
        assert sum(x["reward"] for x in saved) / 2 == pytest.approx(line["eval/reward"])
    (run,) = embedded(result.workdir / "report.html")
    assert run["sets"]["evaluation"]["read"] == {"episodes": 6, "steps": 3, "of": 3}
    (folder / "step-000003.jsonl").touch()
    jaxrl_llm.fit(config, train_data=rows[:4], eval_data=rows[4:])
    assert len(list(folder.iterdir())) == 3
