"""Episodes of several messages and sequences in report.html, from lines written by hand."""

import json

import pytest

from jaxrl_llm.report.page import read_run
from tests.report.runs import agent_lines, calling, episode, said, write_run


@pytest.fixture
def group(tmp_path):
    return lambda lines: read_run(write_run(tmp_path / "run", rollouts={1: lines}), "run")["completions"][0]["groups"][
        0
    ]


def outline(items):
    """Texts, and for a branch the number of messages that it shares and its own outline."""
    return [(x["shared"], outline(x["items"])) if "items" in x else x.get("text", x.get("left_out")) for x in items]


def sequence(prompt, messages, **changes):
    """A message for each letter. Capitals are the assistant's."""
    prompt, messages = ([said("assistant" if x.isupper() else "user", x) for x in part] for part in (prompt, messages))
    return episode(**{"episode": 0} | changes, prompt=prompt, messages=messages)


def test_observations_are_not_counted_as_tokens(group):
    [reply] = group([episode(completion_ids=[5, 6, 7, 8], loss_mask=[1, 0, 0, 1])])["replies"]
    assert reply["tokens"] == 2


def test_size_ranking_and_counts_go_by_episode(group):
    shown = group(agent_lines())
    assert (shown["size"], shown["prompt"]) == (3, "system: Use the tools.\nuser: What is 17 * 23 + 2 ** 10?")
    assert [
        (x["reward"], x["tokens"], x["ending"], *(x["conversation"][key] for key in ("turns", "calls", "branches")))
        for x in shown["replies"]
    ] == [(1, 6, "answer", 4, 2, 2), (0.25, 2, "turns", 2, 0, 0), (None, 2, "crash", 1, 1, 0)]


@pytest.mark.parametrize(
    ("sequences", "prompt", "expected"),
    [
        ([("a", "X"), ("a", "Y"), ("a", "B")], "a", [(1, ["X"]), (1, ["Y"]), "B"]),
        ([("a", "B"), ("a", "B")], "a", [(1, ["B"]), "B"]),
        ([("aBcx", "Y"), ("a", "BcD")], "a", ["B", "c", (3, ["x", "Y"]), "D"]),
        ([("ab", "CdE"), ("as", "F")], "as", [(1, ["b", "C", "d", "E"]), "F"]),
        ([("h", "IjK"), ("hIx", "Y"), ("a", "B")], "a", [(0, ["h", "I", (2, ["x", "Y"]), "j", "K"]), "B"]),
    ],
    ids=["choices", "equal choices", "a fork", "a summary", "a helper's own branch"],
)
def test_a_branch_is_shown_from_where_it_forks(group, sequences, prompt, expected):
    shown = group([sequence(*x) for x in sequences])
    assert shown["prompt"] == "\n".join(f"user: {x}" for x in prompt)
    assert outline(shown["replies"][0]["conversation"]["items"]) == expected


def test_what_a_groups_prompts_do_not_share_is_shown_with_each(group):
    shown = group([sequence("ab", "C"), sequence("aXy", "Z", episode=1), sequence("a", "", episode=2)])
    assert shown["prompt"] == "user: a"
    assert [outline(x["conversation"]["items"]) for x in shown["replies"]] == [["b", "C"], ["X", "y", "Z"], []]


def test_prompts_may_be_strings_or_have_parts(group):
    parts = [said("user", [{"type": "text", "text": "Hello"}]), said("assistant", None), "odd"]
    shown = group([episode(episode=0, prompt="1 + 1 ="), episode(episode=1, prompt=parts)])
    first, second = (x["conversation"]["items"] for x in shown["replies"])
    assert shown["prompt"] == "" and first == [
        {"role": "prompt", "text": "1 + 1 ="},
        {"role": "assistant", "text": "4"},
    ]
    assert outline(second) == ["Hello", None, "odd", "4"]


def test_an_agents_single_completion_stays_compact(group):
    (reply,) = group([sequence("a", "B", ending="answer", unseen=[])])["replies"]
    assert reply["text"] == "B" and "conversation" not in reply


CALL = '{"name": "f", "arguments": {"x": "</think>"}}'
TAGGED = f"<tool_call>{CALL}</tool_call>"


@pytest.mark.parametrize(
    ("content", "calls", "thought", "text"),
    [
        ("Opened by the template.</think>\n\nYes.", 0, "Opened by the template.", "Yes."),
        ("<think>Never closed", 0, "Never closed", None),
        (f"Now.\n{TAGGED}", 1, None, "Now."),
        (f"{TAGGED}<tool_call>{{broken", 1, None, f"{TAGGED}<tool_call>{{broken"),
        ('{"name": "f", "parameters": {}}', 1, None, None),
        ('{"answer": 4}', 0, None, '{"answer": 4}'),
    ],
)
def test_thoughts_and_parsed_calls_are_taken_out_of_the_text(group, content, calls, thought, text):
    message = said("assistant", content, tool_calls=calling("", a=("f", {}))["tool_calls"] * calls)
    (reply,) = group([episode(messages=[message], unseen=[said("user", "<think>mine</think>")])])["replies"]
    first, second = reply["conversation"]["items"]
    assert (first.get("thought"), first.get("text"), second["text"]) == (thought, text, "<think>mine</think>")


def deepseek(*calls):
    """With its tokens, which have wide bars and a low block for a space."""
    text = "".join(f"<|tool_call_begin|>{call}<|tool_call_end|>" for call in calls)
    return f"<|tool_calls_begin|>{text}<|tool_calls_end|>".translate(str.maketrans("|_", "\uff5c\u2581"))


GEMMA = '<|tool_call>call:f{x:<|"|></think><|"|>}<tool_call|>'
V3, V31 = 'function<|tool_sep|>f\n```json\n{"x": "</think>"}\n```', 'f<|tool_sep|>{"x": "</think>"}'


@pytest.mark.parametrize(
    ("two_calls", "one_malformed"),
    [
        (GEMMA + GEMMA, GEMMA + "<|tool_call>call:{"),
        (deepseek(V3, V3), deepseek(V3, "{")),
        (deepseek(V31, V31), deepseek(V31, "{")),
        ('<function_calls>f(x="</think>")\nf()</function_calls>', "<function_calls>f()\nf(1)</function_calls>"),
    ],
    ids=["Gemma 4", "DeepSeek V3", "DeepSeek V3.1", "OLMo 3"],
)
def test_calls_in_a_familys_own_markup_leave_the_text_unless_one_is_malformed(group, two_calls, one_malformed):
    call = calling("", a=("f", {}))["tool_calls"]
    messages = [
        said("assistant", f"Before. {two_calls}After.", tool_calls=call * 2),
        said("assistant", one_malformed, tool_calls=call),
    ]
    (reply,) = group([episode(messages=messages)])["replies"]
    shown = [(x.get("thought"), x["text"], len(x["calls"])) for x in reply["conversation"]["items"]]
    assert shown == [(None, "Before. After.", 2), (None, one_malformed, 1)]


def test_a_long_episode_keeps_its_ends_and_a_branch_from_its_middle(group):
    turns = "aBcDeFgHiJ" * 10
    (reply,) = group([sequence("p" + turns[:50] + "x", "Y"), sequence("p", turns)])["replies"]
    assert outline(reply["conversation"]["items"]) == [*turns[:32], 36, (51, ["x", "Y"]), *turns[-32:]]


def test_huge_episodes_are_bounded(group):
    long = "start" + "x" * 1500 + "end"
    turn = [calling(f"<think>{long}</think>{long}", **dict.fromkeys("abcde", ("f", {"x": long}))), said("tool", long)]
    lines = [
        episode(episode=n, reward=n, prompt=[said("user", f"{k}{long}")], messages=turn * 9)
        for n in range(10)
        for k in range(6)
    ]
    shown = group(lines)
    best, *_, worst = shown["replies"]
    assert (shown["size"], best["reward"], worst["reward"]) == (10, 9, 0) and len(json.dumps(shown)) < 55_000
    assert best["conversation"]["branches_shown"] < best["conversation"]["branches"] == 5
    first = next(x for x in best["conversation"]["items"] if "calls" in x)
    assert first["text"].startswith("start") and first["text"].endswith("end")
    assert len(first["calls"]) + first["more_calls"] == 5
