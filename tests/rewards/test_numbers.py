import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm import rewards
from tests import tiny


@pytest.mark.parametrize(
    ("reply", "gold", "last", "gsm8k"),
    [
        ("It is 74.", "74", 1, 1),
        ("25, 50 or 74", 74, 1, 1),
        ("74 or 25", "74", 0, 0),
        ("174", "74", 0, 0),
        ("74.5", "74", 0, 0),
        ("$1,250.00", "So 2 + 3.\n#### 1250", 1, 1),
        ("**-1,250**" + " and so on" * 60, "-1250", 1, 1),
        ("1250", "-1250", 0, 0),
        ("-$5", "-5", 1, 1),
        ("10-3", "3", 1, 1),
        ("half is .5", 0.5, 1, 1),
        ("#### 18\nThat took 3 steps.", "18", 0, 1),
        ("#### Step 2\nSo it is 18", "18", 1, 1),
        ("\\boxed{1{,}000} in 2 days", "1000", 0, 1),
        ("#### 1. Find the eggs\n9\n#### 2. Sell\nSo 18.", "18", 1, 1),
        ("\\boxed{\\frac{1}{2}}", "1", 0, 0),
        ("\\boxed{\\frac{36}{2}}", "18", 0, 1),
        ("\\boxed{18/5}", "18", 0, 0),
        ("\\boxed{3^{-41}}", "3", 0, 0),
        ("\\boxed{9 \\times 2 = 18 \\text{ m}^2}", "18", 0, 1),
        ("\\boxed{\\$1,\\!250}", "1250", 1, 1),
        ("\N{EN DASH}1\\,250", "-1250", 1, 1),
        ("no number", "0", 0, 0),
        ("2", "1/2", None, None),
        ("18", "18 dollars", 1, 1),
        ("7", None, None, None),
        *(("2", gold, None, None) for gold in ("\\sqrt{2}", "x^2", "(1, 2)", [1, 2], "2x", "2 million", "1 or 2")),
        *(("2", gold, None, None) for gold in ("2\\pi", "#### \\sqrt{2}", "\\boxed{2^x}", "x > 2", "1:2", "1,2")),
        *(("2", gold, None, None) for gold in (float("nan"), float("inf"), "")),
        *(("2", gold, 1, 1) for gold in (["2"], "x = 2", "2\\%", "The answer is 2.", "so $\\boxed{2}$.", "2 m^2")),
        ("250", "1 250", 0, 0),
        ("1250", "1 250", 1, 1),
        ("1\N{NARROW NO-BREAK SPACE}250", "250", 0, 0),
        ("5", "\N{EN DASH}5", 0, 0),
        ("-5", "\N{EN DASH}5", 1, 1),
        *((reply, "2", 0, 0) for reply in ("\\sqrt{2}", "x^2", "2\\pi", "1/2", "\\frac{1}{2}", "#### 2x", "1e2")),
        ("#### 2/3", "2", 0, 0),
        ("\\boxed{2y + x}", "2", 0, 0),
        ("\\boxed{\\text{She has } 2 \\text{ eggs}}", "2", 1, 1),
        *((f"\\boxed{{2 \\text{{{unit}}}}}", "2", 1, 1) for unit in (" T-shirts", " (dollars)", " N", "元", " días")),
        *((f"\\boxed{{2 \\text{{ {unit}}}}}", "2", 1, 1) for unit in ("fifth graders", "more than Al", "do not")),
        *((f"\\boxed{{{box}}}", "2", 1, 1) for box in ("\\displaystyle 2", "{2}", "2m", "₹2", "Rs. 2", "\\approx 2")),
        ("\\boxed{-\\$2}", "-2", 1, 1),
        *(("2", gold, 1, 1) for gold in (["2", "2.0"], "2个", "<answer>2</answer>", "about 2", "2 m/s^2", "答案是2")),
        *((reply, "2", 0, 0) for reply in ("\\sqrt[3]{2}", "#### 2 / 3", "1 / 2", "#### 2 + 3", "#### 2k", "2 pi")),
        *((f"\\boxed{{{box}}}", "2", 1, 0) for box in ("\\text{not } 2", "x >= 2", "x != 2", "x \\le 2", "2 n", "2!")),
        *((f"\\boxed{{{box}}}", "2", 1, 0) for box in ("\\text{negative } 2", "x = 3, y = 2", "x - 2", "f(2)")),
        ("<think>It is 2", "2", 0, 0),
        ("<think>\\boxed{3}</think> 2", "2", 1, 1),
    ],
)
def test_graders(reply, gold, last, gsm8k):
    assert rewards.get("last_number")(completions=[reply], answer=[gold]) == [last]
    assert rewards.get("gsm8k")(completions=[[{"role": "assistant", "content": reply}]], answer=[gold]) == [gsm8k]


@pytest.mark.parametrize("name", ["gsm8k", "gsm8k_strict", "last_number"])
def test_a_thought_that_the_prompt_opened_is_no_answer(name):
    replies, prompts = ["#### 2", "</think>#### 2", "#### 2"], ["a<think>\n", "a<think>\n", "a"]
    assert rewards.get(name)(completions=replies, answer=[2] * 3, prompts=prompts) == [0, 1, 1]


@given(st.integers(-(10**30), 10**30), st.sampled_from(["{}", "{:,}", "{}.00"]), st.text("abc .,$*\n", max_size=9))
def test_a_number_passes_however_it_is_written_and_its_neighbour_fails(number, style, prose):
    reply = f"{prose} {style.format(number)} {prose}"
    assert rewards.gsm8k([reply, reply], answer=[str(number), number + 1]) == [1.0, 0.0]


@pytest.mark.skipif(not tiny.GSM8K.exists(), reason="needs GSM8K's published solutions; set GSM8K_DATA")
def test_gsm8k_agrees_with_the_published_verdicts():
    rows = tiny.read_lines(tiny.GSM8K / "gsm8k_graded_solutions.jsonl")
    graded = [(value, row["ground_truth"]) for row in rows for value in row.values() if isinstance(value, dict)]
    scores = rewards.gsm8k([value["solution"] for value, _ in graded], answer=[gold for _, gold in graded])
    agreed = sum(score == value["is_correct"] for score, (value, _) in zip(scores, graded, strict=True))
    assert len(graded) == 1600 and agreed / 1600 >= 0.998
    golds = [row["answer"] for row in tiny.read_lines(tiny.GSM8K / "gsm8k_test.jsonl")]
    assert rewards.gsm8k(golds, answer=[gold.rpartition("#### ")[2] for gold in golds]) == [1.0] * 1319
