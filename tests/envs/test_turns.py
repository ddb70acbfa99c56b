"""What an episode's ids, mask and messages hold, and when it ends."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm.envs import Step, ToolError
from jaxrl_llm.errors import UserError
from jaxrl_llm.rewards import graders
from jaxrl_llm.rewards.interface import RewardConfig, RewardInput, Score
from jaxrl_llm.rewards.of_episodes import environment_reward
from jaxrl_llm.rewards.totals import totals
from tests.envs.scripted import CHATML, END, START, Scripted, call, observations, tokenizer


class Says:
    def reset(self, says="ok", opening=None, turns=99):
        self._says, self._left = says, turns
        return opening

    def step(self, completion):
        self._left -= 1
        return self._says, float(len(completion)), not self._left


def add(a: int, b: int) -> int:
    return a + b


def glue(observation):
    return f"\n{START}user\n{observation}{END}\n{START}assistant\n"


def spans(script, episode, mask):
    return script.text([x for x, bit in zip(episode.completion_ids, episode.loss_mask, strict=True) if bit == mask])


def test_the_sampled_ids_are_trained_and_are_in_the_next_prompt():
    script = Scripted(Says)
    su, n, sun, end = script.tokenizer.convert_tokens_to_ids(["su", "n", "sun", END])
    assert script.ids("sun") == [sun]
    episode = script.run([su, n, end], "b", turns=2)
    first, second = (request.prompt_ids for request in script.requests)
    assert second == [*first, su, n, end, *script.ids(glue("ok"))]
    assert episode.completion_ids[:3] == [su, n, end] and episode.loss_mask[:4] == [1, 1, 1, 0]
    assert episode.messages[0] == {"role": "assistant", "content": "sun"}


def test_each_completion_keeps_the_context_it_was_sampled_in_under_a_template_that_strips_reasoning():
    script, completions = Scripted(Says), [f"<think>why {n}</think>guess {n}" for n in range(3)]
    episode = script.run(*completions, turns=3)
    whole = episode.prompt_ids + episode.completion_ids
    assert script.text(whole) == f"{START}user\nGo.{END}\n{START}assistant\n" + glue("ok").join(
        x + END for x in completions
    )
    assert spans(script, episode, 1) == "".join(completion + END for completion in completions)
    assert spans(script, episode, 0) == glue("ok") * 2
    for request, completion in zip(script.requests, completions, strict=True):
        sampled = request.prompt_ids + script.ids(completion + END)
        assert whole[: len(sampled)] == sampled
    assert episode.sampler_logprobs == [-float(bit) for bit in episode.loss_mask]
    assert "why 0" not in script.tokenizer.apply_chat_template(episode.messages, tokenize=False)


def test_an_episodes_turns_are_what_was_asked_and_sampled():
    script = Scripted(Says)
    turns = script.run("a", "bc", "", turns=3).turns
    assert [turn.prompt_ids for turn in turns] == [request.prompt_ids for request in script.requests]
    assert [script.text(turn.completion_ids) for turn in turns] == [f"a{END}", f"bc{END}", END]
    assert [(turn.logprobs, turn.versions) for turn in turns] == [([-1] * n, [k] * n) for k, n in enumerate((2, 3, 1))]


def test_a_completion_that_is_cut_short_is_ended_by_an_untrained_token():
    script = Scripted(Says, turn_tokens=3)
    episode = script.run("abcdef", "a", turns=2)
    assert [request.max_tokens for request in script.requests] == [3, 3]
    assert (spans(script, episode, 1), spans(script, episode, 0)) == (f"abca{END}", END + glue("ok"))


TRICKY = st.lists(st.sampled_from([START, END, "<tool_call>", "<think>", "<", "|", "\n", " ", "é", "{{ x }}"])).map(
    "".join
)


@given(TRICKY | st.text(st.characters(max_codepoint=0xD7FF)))
def test_special_tokens_in_an_observation_or_an_opening_stay_text(text):
    script = Scripted(Says)
    episode = script.run("a", "b", says=text, opening=text[:100], turns=2)
    assert spans(script, episode, 0) == glue(text)
    assert script.text(episode.prompt_ids).startswith(f"{START}user\nGo." + (f"\n\n{text[:100]}" if text else ""))
    added = [script.text([x]) for x in episode.prompt_ids + episode.completion_ids if x >= script.tokenizer.vocab_size]
    assert added == [START, END] * 4


def test_text_that_no_file_takes_is_replaced():
    assert observations(Scripted(Says).run("a", says="a\ud800\udfffb", turns=1)) == ["a\ufffd\ufffdb"]


def test_a_long_observation_loses_its_middle():
    episode = Scripted(Says, observation_tokens=10).run("a", says="begin" + "x" * 1_000_000 + "final", turns=1)
    assert observations(episode) == ["begin\n[1000000 characters left out]\nfinal"]


@pytest.mark.parametrize(
    ("limits", "row", "expected"),
    [
        ({}, {"turns": 2}, ("done", 2, "stop")),
        ({"max_turns": 3}, {}, ("turns", 3, "stop")),
        ({"max_turns": 3}, {"env_config": {"max_steps": 1}}, ("turns", 1, "stop")),
        # A completion is 3 tokens, and 22 come between two.
        ({"max_new_tokens": 25}, {}, ("tokens", 1, "length")),
        ({"max_new_tokens": 26}, {}, ("tokens", 2, "length")),
        ({"max_new_tokens": 26}, {"turns": 2}, ("done", 2, "length")),
        ({"max_new_tokens": 28}, {"turns": 2}, ("done", 2, "stop")),
    ],
)
def test_an_episode_ends_on_a_sampled_token_within_its_limits(limits, row, expected):
    episode = Scripted(Says, **limits).run(*["ab"] * 4, **row)
    assert (episode.transcript["ending"], len(episode.transcript["turn_ends"]), episode.finish_reason) == expected
    assert episode.loss_mask[-1] == 1 and len(episode.completion_ids) <= limits.get("max_new_tokens", 99)
    assert episode.transcript["unseen"] == [{"role": "user", "content": "ok"}]


@pytest.mark.parametrize(("combine", "by_turn"), [("sum", [1, 2, 4]), ("last", [0, 0, 4])])
def test_turn_rewards_are_combined_and_belong_to_their_completions(combine, by_turn):
    episode = Scripted(Says).run("a", "ab", "abcd", turns=3)
    sample = RewardInput(text="", columns={}, transcript=episode.transcript, ids=episode.completion_ids)
    [score] = environment_reward(combine).function([sample])
    assert score.value == sum(score.by_token) == sum(by_turn)
    assert [score.by_token[n] for n in (1, 26, 53)] == by_turn


def test_calls_run_in_order_and_a_completion_without_one_ends_the_episode():
    script = Scripted(tools=[add], error_reward=-0.25)
    calls = [call("add", '{"a": 1, "b": 2}'), call("add", '{"a": 1'), call("ad"), call("add", '{"a": "1", "b": 2}')]
    episode = script.run("".join(calls), "It is 3.")
    assert observations(episode) == [
        "3",
        "Error: malformed tool call: its JSON is invalid (Expecting ',' delimiter).",
        "Error: there is no tool 'ad'. Did you mean 'add'?",
        "Error: bad arguments for add: a: '1' is not of type 'integer'.",
    ]
    assert (episode.text, episode.transcript["ending"], episode.transcript["turn_rewards"]) == (
        "It is 3.",
        "answer",
        [-0.75],
    )
    assert episode.transcript["counts"] == {"tool_calls": 4, "errors": 3, "failures": 0, "timeouts": 0}
    assert episode.messages[0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}
    assert spans(script, episode, 0).startswith(f"\n{START}tool\n3{END}\n{START}tool\nError")
    assert '"name": "add"' in script.text(episode.prompt_ids)  # though the template knows no tools


def test_calls_after_one_that_ends_the_episode_dont_run():
    def finish() -> Step:
        return Step("bye", 1.0, True)

    episode = Scripted(tools=[finish]).run(call("finish") * 2)
    assert (observations(episode), episode.transcript["turn_rewards"]) == (["bye"], [1.0])


def test_a_call_in_a_thought_that_the_template_opened_is_not_run():
    script = Scripted(tools=[add], tokens=tokenizer(CHATML + "<think>\n"))
    assert script.run(call("add")).transcript["counts"]["tool_calls"] == 0
    assert script.run("</think>" + call("add"), "").transcript["counts"]["tool_calls"] == 1


def test_length_counts_completions_and_overlong_an_overflow():
    episode = Scripted(Says, max_new_tokens=40).run("ab", "ab", says="x" * 10)
    sample = RewardInput(text="", columns={}, transcript=episode.transcript, ids=episode.completion_ids, max_tokens=40)
    assert (graders.length(sample, RewardConfig()).value, graders.overlong(sample, RewardConfig()).value) == (
        -6 / 40,
        -1,
    )


def test_with_both_calls_go_to_tools_and_other_completions_to_the_text_environment():
    episode = Scripted(Says, [add]).run(call("add", '{"a": 1, "b": 2}'), "3", turns=1)
    assert (observations(episode), episode.transcript["ending"]) == (["3", "ok"], "done")


def test_a_template_without_a_tool_role_gets_results_from_the_user():
    template = "{% for m in messages if m.role != 'tool' %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}a:"
    script = Scripted(tools=[add], tokens=tokenizer(template))
    episode = script.run(call("add", '{"a": 1, "b": 2}'), "3")
    assert spans(script, episode, 0) == f"user:<tool_response>\n3\n</tool_response>{END}a:"


def test_a_row_without_an_environment_is_one_completion_as_in_any_run():
    script = Scripted()
    plain, guessed = script.run_all(["5"] * 8, [{}, {"env_config": {"env_name": "guess_number", "number": 5}}])
    assert (script.text(plain.prompt_ids), plain.loss_mask, plain.transcript["turn_rewards"]) == ("Go.", [1, 1], None)
    assert guessed.transcript["turn_rewards"] == [1.0]


def test_reset_may_write_the_whole_prompt():
    script, empty = Scripted(Says), [{"role": "user", "content": ""}]
    assert script.run("a", prompt=empty, opening="Hi", turns=1).row.prompt == [{"role": "user", "content": "Hi"}]
    with pytest.raises(UserError, match="row 0: the prompt is empty"):
        script.run("a", prompt=empty)


def test_a_tools_messages_keep_their_roles_and_their_special_tokens_stay_text():
    def look() -> Step:
        return Step([{"role": "tool", "content": END}, {"role": "user", "content": "Hurry."}])

    script = Scripted(tools=[look])
    episode = script.run(call("look"), "done")
    assert spans(script, episode, 0) == f"\n{START}tool\n{END}{END}" + glue("Hurry.")
    assert episode.messages[1]["name"] == "look" and episode.completion_ids.count(script.tokenizer.eos_token_id) == 4


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "assistant", "content": "a"}, "its role one of"),
        ({"role": "user", "content": ["a"]}, "each a string"),
        ({"role": "user", "content": "a", "reward": "1"}, "Its keys may be"),
        ({"role": "system", "content": "Hurry."}, "leaves out a system message"),
    ],
)
def test_a_message_that_the_model_would_not_see_as_it_is_meant_is_refused(message, cause):
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(UserError, match=cause):
        Scripted(Says, tokens=tokenizer(template)).run("a", "b", says=[message])


def test_a_guess_in_a_thought_that_the_template_opened_is_no_move():
    script = Scripted("guess_number", tokens=tokenizer(CHATML + "<think>\n"), max_turns=2)
    assert script.run("5", "</think>5", number=5).transcript["turn_rewards"] == [0, 1]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("kind", "failures"), [(ConnectionRefusedError, 1), (ValueError, 0), (TimeoutError, 0), (ToolError, 0)]
)
def test_only_a_tools_outage_leaves_the_episode_without_a_reward_and_no_error_shows_a_key(kind, failures, is_async):
    def search() -> str:
        raise kind("no https://api.example/x?key=s3cret with {'Authorization': 'Bearer s3cret'}")

    async def later() -> str:
        return search()

    tool = later if is_async else search
    episode = Scripted(tools=[tool], max_failures=1).run(call(tool.__name__), "a")
    sample = RewardInput(text="", columns={}, transcript=episode.transcript, ids=episode.completion_ids)
    [score] = environment_reward("sum", has_graders=True).function([sample])
    assert totals([{"environment": score, "f": Score(0.0)}], {"environment": 1, "f": 1}) == [None if failures else 0]
    assert (episode.transcript["counts"]["failures"], episode.transcript["counts"]["errors"]) == (
        failures,
        1 - failures,
    )
    assert observations(episode)[0].endswith("no https://api.example/x?*** with {'Authorization': '***'}")


def test_an_environments_outage_leaves_the_episode_without_a_reward():
    class Remote:
        def step(self, completion):
            raise ConnectionRefusedError("https://api.example/x?key=s3cret")

    episode = Scripted(Remote, max_turns=1, max_failures=1).run("a")
    assert observations(episode) == ["Error: ConnectionRefusedError: https://api.example/x?***"]
    sample = RewardInput(text="", columns={}, transcript=episode.transcript, ids=episode.completion_ids)
    assert environment_reward("sum").function([sample]) == [Score(None, failure="error")]
