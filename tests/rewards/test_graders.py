import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm import UserError, rewards
from jaxrl_llm.rewards.built_in import NAMES
from tests.rewards.batches import scores


@pytest.mark.parametrize(
    ("name", "reply", "gold", "score"),
    [
        ("gsm8k_strict", "so\n#### 1,250\nin 3 steps", "x\n#### 1250", 1),
        ("gsm8k_strict", "#### -$5", "-5", 1),
        ("gsm8k_strict", "It is 18.", "18", 0),
        ("gsm8k_strict", "#### Step 18", "18", 0),
        ("exact_match", "  new   YORK.", ["NYC", "New York"], 1),
        ("exact_match", "<answer>7</answer>", "007", 0),
        ("exact_match", "so \\boxed{a{b}}", "a{b}", 1),
        ("gsm8k_strict", "#### 1. Step one\nmore", "1", 0),
        ("exact_match", "<answer>\\boxed{\\text{Paris}}</answer>", "paris", 1),
        ("exact_match", "**4**", 4.0, 1),
        ("exact_match", "x", None, None),
        ("exact_match", "nan", float("nan"), None),
        ("exact_match", "", " ", None),
        ("exact_match", "<think>", ".", 0),
        ("boxed_format", "<think>\\boxed{1}", "", 0),
        ("multiple_choice", "b", "B", 1),
        ("multiple_choice", "A dog barks. The answer is **(C)**, I think.", "(C)", 1),
        ("multiple_choice", "Answer: A. No, the answer is: D", "A", 0),
        ("multiple_choice", "The answer is A or B", "A", 0),
        ("multiple_choice", "The answer is Blue", "B", 0),
        ("multiple_choice", "(A) one (B) two", "B", 0),
        ("multiple_choice", "\\boxed{\\text{B}}", 1, 1),
        ("multiple_choice", "C) green", "green", 1),
        ("multiple_choice", "A", "purple", None),
        *(("multiple_choice", "B", gold, 1) for gold in ("1", ["B"], "B) blue")),
        ("boxed_format", "\\boxed{\\frac{1}{2}}", "", 1),
        ("boxed_format", "\\boxed{\\frac{1}{2}", "", 0),
        ("boxed_format", "\\boxed{}", "", 0),
        ("hashes_format", "#### 4", "", 1),
        ("hashes_format", "#### Step", "", 0),
        ("think_format", "<think>a</think> b", "", 1),
        ("think_format", "<think>a</think>", "", 0),
        ("think_format", "<think>a", "", 0),
        ("think_format", "<think>a</think><think>b</think> c", "", 0),
    ],
)
def test_a_grader(name, reply, gold, score):
    assert rewards.get(name)(completions=[reply], answer=[gold], choices=[["red", "blue", "green"]]) == [score]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("A. Paris is in France, so no.\nB. Rome is right.\nSo the correct option is B.", "B"),
        ("A) Paris\nB) Rome\nC) Oslo", None),
        ("(A) is wrong. So B.", "B"),
        ("Answer: A good way is to guess. So (B).", "B"),
        ("The answer is A because it is", "A"),
        *((f"The answer is{rest}", "B") for rest in (": I think B", " (b).", " B, A is wrong")),
        *((f"Let me see.\n{last}", "B") for last in ("B", "**B**", "B. Rome", "### Final Answer\nB", "#### B")),
        *((text, "B") for text in ("Option B is correct.", '{"answer": "B"}', "\\boxed{\\mathbf{B}}")),
    ],
)
def test_the_choice_that_a_reply_settles_on(reply, letter):
    assert scores("multiple_choice", [reply], {"answer": ["B"]})[0].extracted == letter


def test_a_gold_choice_that_looks_like_a_letter():
    choices = [["x", "y", "z"], ["Java", "C", "Go"], ["A", "B"]]
    assert rewards.get("multiple_choice")(["B"] * 3, ["y", "C", "B"], choices=choices) == [1, None, 1]


def test_penalties():
    def penalty(name, **settings):
        return rewards.get(name, max_new_tokens=8, **settings)([""] * 4, completion_ids=[[0] * n for n in (2, 6, 7, 8)])

    assert penalty("length") == [-0.25, -0.75, -0.875, -1] and penalty("unfinished") == [0, 0, 0, -1]
    assert penalty("overlong") == [0, 0, -0.5, -1] and penalty("overlong", overlong_tokens=4) == [0, -0.5, -0.75, -1]
    with pytest.raises(UserError, match="max_new_tokens=N"):
        rewards.get("length")([""])


def test_after_think_reads_only_the_answer_and_an_open_thought_is_wrong():
    replies = ["<think>4</think> 5", "5</think> 4", "<think>it is 4", "4", "<think>4</think>"]
    found = scores("gsm8k", replies, {"answer": [4] * 5}, after_think=True)
    assert [(score.value, score.extracted) for score in found] == [(0, "5"), (1, "4"), (0, None), (0, None), (0, None)]


pieces = st.sampled_from(
    ["\\boxed", "{", "}", "####", "<answer>", "</answer>", "</think>", "answer is", *"(A) -1,.$\\"]
)


@given(st.lists(pieces, max_size=12).map("".join))
def test_any_reply_gets_a_score(reply):
    for name in set(NAMES) - {"math", "reasoning_gym", "judge", "rubrics", "code_tests"}:  # each has its own tests
        [score] = scores(name, [reply], {"answer": ["A" if name == "multiple_choice" else "1"]}, max_failures=0)
        assert score.value is not None
