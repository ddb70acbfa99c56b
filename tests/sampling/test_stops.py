"""Stop strings, and pass@k in a run's evaluations."""

import json
import math

import hypothesis
import pytest
import tokenizers
import transformers
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

import jaxrl_llm as jrl
from jaxrl_llm import UserError, cli
from jaxrl_llm.config.keys import split_stops
from jaxrl_llm.config.validation import resolve
from jaxrl_llm.rollouts.stops import StopStrings
from jaxrl_llm.sampling.sampler import DrawKey, Request, SamplingParams
from tests import episodes, tiny

ROWS = [{"prompt": f"{n} and {n}"} for n in range(4)]
STOPS = ["u", "3", ",", "aa", " ", "?", "7"]  # `u` is also inside `su`, `sun` and `<unk>`
PARTS = st.lists(
    st.sampled_from(["a", "b", "ab", " ", "\n", "é", "日", "😀", "\xad", "<end>"]), min_size=1, max_size=12
)


def byte_level():
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=266, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(["ab ab\n", " 日", " é", "a😀"], trainer)
    return core


def sentence_piece():
    pieces = ["▁", "a", "b", "▁a", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("a", "b")]
    core = tokenizers.Tokenizer(models.BPE({x: n for n, x in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    core.decoder = decoders.Sequence(list(steps))
    return core


@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_the_rule_finds_the_token_that_completes_a_string_however_often_it_is_asked(make):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=make(), eos_token="<end>")

    @hypothesis.settings(max_examples=300)
    @hypothesis.given(PARTS.map("".join), st.lists(PARTS.map(lambda x: "".join(x[:2])), min_size=1), st.integers(1, 5))
    def check(text, stops, stride):
        """The tokenizer's offsets say which tokens spell each character."""
        encoded = tokenizer(text, return_offsets_mapping=True)
        last = min((text.find(x) + len(x) - 1 for x in stops if x in text), default=None)
        expected = 0 if last is None else sum(start <= last for start, _ in encoded["offset_mapping"])
        sampling = SamplingParams(samples=1, max_new_tokens=99, stop=StopStrings.of(stops, tokenizer))
        ids = encoded["input_ids"]
        ends = (sampling.stop_at(ids[: checked + stride], checked) for checked in range(0, len(ids), stride))
        assert next(filter(None, ends), 0) == expected

    check()


def test_the_rule_reads_only_the_end_of_what_it_has_seen_and_is_equal_from_step_to_step():
    tokenizer = tiny.tokenizer()
    one, other = (
        SamplingParams(samples=1, max_new_tokens=9, stop=StopStrings.of("12", tokenizer), stop_ids=(2,)) for _ in "ab"
    )
    assert one == other and hash(one) == hash(other)
    assert one.stop_at([None] * 1000 + [4, 63, 5, 2], 1002) == 1003  # 63 is padding, which has no text
    assert one.stop_at([4, 2, 4, 5], 0) == 2


def test_the_key_takes_a_string_or_a_list():
    for value in ("a, b", "[END]", "\n", ["\n\n", '["'], []):
        expected = [value] if isinstance(value, str) else value
        assert split_stops(resolve({"rollout.stop": value}).rollout.stop) == expected
    for faulty in ('["a", ""]', '["a"', "['a']", [1], ["a", ["b"]]):
        with pytest.raises(UserError, match=r"rollout\.stop should be a string"):
            resolve({"rollout.stop": faulty})
    with pytest.raises(UserError, match="stop should be a string"):
        StopStrings.of(["a", ""], None)


def until_a_stop(ids, stops=STOPS):
    decode = tiny.tokenizer().decode
    return next((ids[:n] for n in range(len(ids)) if any(x in decode(ids[:n]) for x in stops)), ids)


@pytest.mark.wide
def test_a_completion_is_what_it_would_have_been_up_to_the_string(model_folder):
    sampler = jrl.JaxSampler(model := tiny.load(model_folder))
    sampler.update_weights(model, 0)
    requests, options = [Request([1, 5 + n], DrawKey(0, 0, n)) for n in range(2)], {"samples": 4, "max_new_tokens": 48}
    endless = [x for group in sampler.generate(requests, SamplingParams(**options)) for x in group]
    # Across the 16th token, which is where the host first looks.
    stops = [tiny.tokenizer().decode(x.ids[14:19]) for x in endless[:3]]
    sampling = SamplingParams(stop=StopStrings.of(stops, model.source.tokenizer), **options)
    stopped = [x for group in sampler.generate(requests, sampling) for x in group]
    assert [x.ids for x in stopped] == [until_a_stop(x.ids, stops) for x in endless]
    assert [x.finish_reason for x in stopped] == ["stop"] * 3 + ["length"] * 5
    assert all(len(x.ids) == len(x.logprobs) == len(x.policy_versions) for x in stopped)


def test_a_run_trains_and_evaluates_completions_that_end_with_a_string(config):
    seen = []

    def is_stopped(completion_ids, **_):
        assert completion_ids == [until_a_stop(ids) for ids in completion_ids]
        seen.append([float(any(x in text for x in STOPS)) for text in tiny.tokenizer().batch_decode(completion_ids)])
        return seen[-1]

    tiny.change(config, steps=1, rollout__stop=STOPS, eval__samples=4, eval__temperature=1.0)
    start, step = jrl.fit(config, rewards=is_stopped, train_data=ROWS, eval_data=ROWS).metrics
    assert step["rollout/logprob_gap"] < 1e-5 and 0 < step["reward/mean"] < 1
    for episode in tiny.rollouts(config.workdir):
        has_ended = episode["reward"] or episode["completion_ids"][-1] in tiny.STOPS
        assert episode["finish_reason"] == ("stop" if has_ended else "length")
    failures = [seen[0][n : n + 4].count(0) for n in range(0, 16, 4)]
    for k in (1, 2, 4):
        assert start[f"eval/pass@{k}"] == pytest.approx(
            1 - sum(math.comb(x, k) for x in failures) / 4 / math.comb(4, k)
        )
    assert 0 < start["eval/pass@1"] < start["eval/pass@4"]


@pytest.mark.wide
def test_a_turn_ends_with_a_string_and_then_gets_the_templates_end(model_folder, tmp_path):
    result = jrl.fit(episodes.config(model_folder, tmp_path, steps=1, rollout__stop=STOPS))
    assert result.metrics[0]["rollout/logprob_gap"] < 1e-5
    closed = 0
    for episode in tiny.rollouts(tmp_path):
        turn, is_stopped = [], False
        for token, is_sampled in zip(episode["completion_ids"], episode["loss_mask"], strict=True):
            if is_sampled:
                turn.append(token)
                assert turn == until_a_stop(turn)
                is_stopped = turn == until_a_stop([*turn, 0])
            elif turn:
                assert token == tiny.EOS or not is_stopped
                turn, closed = [], closed + is_stopped
        assert not is_stopped or episode["ending"] == "tokens" or episode["finish_reason"] == "stop"
    assert closed > 3


@pytest.mark.wide
def test_the_commands_take_a_stop_string_min_p_and_a_processor(model_folder, tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (own := tmp_path / "own.py").write_text("def count(logits, token, position): return logits.at[3 + position].add(9)")
    flags = [str(model_folder), f"--data={rows}", "--max-new-tokens=8", "--samples=2", "--min-p=0.5", "--stop=23"]
    assert cli.main(["generate", *flags, f"--config.rollout.logits_processor={own}:count"]) == 0
    replies = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(x["completion"], x["finish_reason"]) for x in replies] == [("0123", "stop")] * 8


@pytest.mark.wide
def test_a_score_that_is_no_verdict_has_pass_at_k_only_with_a_threshold(config, tmp_path):
    sets = {"train_data": ROWS, "eval_data": {"a": ROWS[:2], "b": ROWS[2:]}}
    [line] = jrl.fit(tiny.change(config, steps=0, eval__samples=2, eval__temperature=1.0), **sets).metrics
    assert not [name for name in line if "pass@" in name]
    [line] = jrl.fit(tiny.change(config, workdir=str(tmp_path / "other"), eval__pass_reward=0.5), **sets).metrics
    assert 0 < line["eval/pass@1"] < line["eval/pass@2"] == (line["eval/a/pass@2"] + line["eval/b/pass@2"]) / 2
