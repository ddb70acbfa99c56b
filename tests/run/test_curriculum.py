import collections
import json

import pytest

import jaxrl_llm
from jaxrl_llm import UserError, fit
from tests import tiny

# A third are always solved, a third never, and the last is too long.
ROWS = [{"prompt": f"{n}" + " up" * 40 * (n == 9), "kind": n % 3} for n in range(10)]


def reward(completion_ids, kind):
    return [x if own == 2 else own for x, own in zip(tiny.checksum(completion_ids), kind, strict=True)]


def drawn(workdir, steps):
    return [[line["row_id"] for line in tiny.rollouts(workdir, step)[::4]] for step in range(1, steps + 1)]


def test_a_tied_row_rests_for_longer_each_time_and_comes_back_for_good_once_it_splits(model_folder):
    model, tokenizer = jaxrl_llm.load_model(model_folder, tiny.mesh())
    prompts = jaxrl_llm.load_prompts([{"prompt": str(n)} for n in range(2)], tokenizer, shuffle=False)
    seen = collections.Counter()

    def splits_late(prompts):
        seen[prompts[0]] += 1
        return [0, prompts[0] == "1" or seen["0"] > 4]

    options = {"batch_size": 1, "group_size": 2, "max_new_tokens": 1, "curriculum": 8}
    with jaxrl_llm.Rollouts(jaxrl_llm.JaxSampler(model), prompts, rewards=splits_late, **options) as rollouts:
        ids = "".join(str(rollouts.next(model, version=0)[0][0].row.id) for _ in range(34))
        json.dumps(rollouts.get_state()["curriculum"])
    assert ids == "01111" + "01111" + "011111111" * 2 + "010101"  # in the epochs 0, 4, 8, 16, 24, 25 and 26


@pytest.mark.wide
@pytest.mark.parametrize("ahead", [(0, 0), (2, 0), (0, 2), (1, 2)], ids=str)
def test_a_resume_draws_the_same_rows_with_lag_and_refills(config, tmp_path, ahead):
    tiny.change(config, rollout__curriculum=6, rollout__max_lag=ahead[0], rollout__max_refills=ahead[1])
    whole = fit(tiny.change(config, steps=8), rewards=reward, train_data=ROWS)
    for steps in (3, 8):
        resumed = fit(
            tiny.change(config, steps=steps, workdir=str(tmp_path / "other")), rewards=reward, train_data=ROWS
        )
    assert resumed.steps_trained == 5 and drawn(resumed.workdir, 8) == drawn(whole.workdir, 8)
    assert tiny.untimed(resumed.metrics) == tiny.untimed(whole.metrics)
    assert tiny.same_weights(resumed.export, whole.export)

    last, skipped = whole.metrics[-1], sum(line["curriculum/skipped_rows"] for line in whole.metrics)
    met = 8 * 4 + skipped + last["data/dropped_rows"] + sum(line["rollout/replaced_groups"] for line in whole.metrics)
    assert (
        last["curriculum/tied_rows"] == 6 and skipped > 12 and last["data/dropped_rows"] in (met // 10, met // 10 + 1)
    )


@pytest.mark.wide
def test_a_fork_keeps_what_is_known_of_the_rows_only_if_it_has_the_same(config, tmp_path):
    parent = fit(tiny.change(config, rollout__curriculum=6, steps=3), rewards=reward, train_data=ROWS).workdir
    tiny.change(config, steps=4, checkpoint__fork=str(parent), optimizer__learning_rate=0.01)
    for name, rows, tied in (("same", ROWS, 6), ("more", [{"prompt": "a", "kind": 2}] * 30, 0)):
        result = fit(tiny.change(config, workdir=str(tmp_path / name)), rewards=reward, train_data=rows)
        assert result.metrics[-1]["curriculum/tied_rows"] == tied


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout__curriculum": 1}, "0, or at least 2"),
        ({"rollout__group_size": 1, "loss__type": "reinforce_pp"}, "compares the rewards within a group"),
        ({"method": "sft"}, "samples nothing"),
    ],
)
def test_a_mistake_is_named(config, changes, message):
    with pytest.raises(UserError, match=message):
        fit(tiny.change(config, **{"rollout__curriculum": 16} | changes))
