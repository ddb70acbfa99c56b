import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm.data.tasks import TASKS
from jaxrl_llm.envs import ToolError
from jaxrl_llm.envs.examples import WORDS, calculator
from tests.envs.scripted import Scripted, call, observations


def test_guess_number_hints_and_goes_on():
    episode = Scripted("guess_number").run("Hmm.", "From 1-10, 9", "-2", "It's 7!", number=7)
    assert observations(episode) == [
        "Reply with a number from 1 to 10.",
        "It is lower than 9. Guess again.",
        "It is higher than -2. Guess again.",
        "Correct!",
    ]
    assert episode.transcript["turn_rewards"] == [0, 0, 0, 1]


def test_wordle_marks_a_letter_only_as_often_as_the_word_has_it():
    episode = Scripted("wordle").run("no", "SPEED", "paper", "paper", "I think apple", word="apple")
    assert observations(episode)[1:3] == ["speed: X G Y X X", "paper: Y Y G Y X"]
    assert episode.transcript["turn_rewards"] == pytest.approx([0, 0.1, 0.1, 0, 1.3])
    assert {len(word) for word in WORDS} == {5}


def test_the_counter_pays_nothing_for_a_round_trip():
    episode = Scripted("counter").run(*map(call, ["increment", "decrement", "increment", "submit"]), start=4, target=5)
    assert episode.transcript["turn_rewards"] == pytest.approx([0.1, -0.1, 0.1, 1])
    assert Scripted("counter").run(call("submit"), target=5).transcript["turn_rewards"] == [0]


@given(st.integers(), st.integers(), st.integers())
def test_the_calculator_is_exact(a, b, c):
    assert calculator(f"{a} * ({b} - {c}) + 0.1 + 0.2 - 3/10") == str(a * (b - c))


@pytest.mark.parametrize(
    "expression", ["", "1/0", "9**9**9", "abs(1)", "1 2", "()", "...", "(" * 200, "1+" * 200 + "1"]
)
def test_the_calculator_refuses_all_else(expression):
    with pytest.raises(ToolError):
        calculator(expression)


@pytest.mark.parametrize("task", ["env:counter", "env:calculator", "env:coding"])
def test_held_out_rows_are_not_trained_on(task):
    train, held_out = ({str(row) for row in rows} for rows in TASKS[task]())
    assert len(held_out) >= 64 and not train & held_out
