"""Built-in tasks, generated on the spot. In those with tools, a worked example shows a small model how to call one."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrl_llm.errors import UserError, did_you_mean, needs_extra

Split = list[dict[str, Any]]
Task = Callable[[], tuple[Split, Split]]  # gives the training rows and the held-out ones


def largest() -> tuple[Split, Split]:
    """2,000 training and 200 held-out questions. No three numbers are in both, in any order."""
    triples = np.array(list(itertools.combinations(range(10, 100), 3)))
    random = np.random.RandomState(0)  # the one generator whose stream NumPy promises never to change
    rows = []
    for triple in triples[random.choice(len(triples), 2200, replace=False)]:
        a, b, c = random.permutation(triple)
        rows.append({"question": f"Which is the largest: {a}, {b} or {c}?", "answer": str(max(a, b, c))})
    return rows[:2000], rows[2000:]


def _recast(make: Callable[[list[int], int, int], Split]) -> Task:
    """The same questions, as the rows that `make(its numbers, the answer, a wrong answer)` gives."""

    def rows(split: Split) -> Iterator[dict[str, Any]]:
        for index, row in enumerate(split):
            numbers = [int(number) for number in re.findall(r"\d+", row["question"])]
            ranked = sorted(numbers)
            for made in make(numbers, ranked[2], ranked[index % 2]):
                yield {"prompt": [_message("user", row["question"])]} | made

    def task() -> tuple[Split, Split]:
        train, held_out = largest()
        return list(rows(train)), list(rows(held_out))

    return task


def _reply(number: int) -> list[dict[str, Any]]:
    return [_message("assistant", f"The largest is {number}.")]


def _comparison(numbers: list[int], answer: int, smaller: int) -> Split:
    """Half of the wrong answers are too large, or a reward model would learn to pay for any large number."""
    larger = answer + 1 + min(numbers) % max(99 - answer, 1)
    return [{"chosen": _reply(answer), "rejected": _reply(larger if sum(numbers) % 2 else smaller)}]


def _steps(numbers: list[int], answer: int) -> dict[str, Any]:
    """The first two numbers are compared, and then the winner with the third. A wrong answer errs in either step."""
    a, b, c = numbers
    winner = answer if answer != c else max(a, b)
    steps = [f"Of {a} and {b}, the larger is {winner}.", f"The largest is {answer}."]
    return {"completions": steps, "labels": [winner == max(a, b), answer == max(numbers)]}


def _repeated(question: str) -> Task:
    """The same prompt in every row, for episodes that differ by their seed alone."""
    row = {"prompt": [_message("user", question)]}
    return lambda: ([row] * 2000, [row] * 200)


def _shuffled(rows: Split, held_out: int) -> tuple[Split, Split]:
    rows = [rows[n] for n in np.random.RandomState(0).permutation(len(rows))]
    return rows[held_out:], rows[:held_out]


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _called(name: str, result: str, **arguments: str) -> list[dict[str, Any]]:
    call = {"type": "function", "id": "example00", "function": {"name": name, "arguments": arguments}}
    answer = _message("tool", result) | {"name": name, "tool_call_id": call["id"]}
    return [_message("assistant", "") | {"tool_calls": [call]}, answer]


def counter() -> tuple[Split, Split]:
    """Moving a counter to a target that is at most two steps away."""

    def ask(start: int, target: int) -> dict[str, Any]:
        return _message("user", f"The counter is {start}. Make it {target}, and submit.")

    example = [ask(0, 1), *_called("increment", "The counter is 1."), *_called("submit", "Submitted 1.")]
    rows = [
        {"prompt": [*example, ask(start, start + gap)], "start": start, "target": start + gap}
        for start, gap in itertools.product(range(2, 98), (-2, -1, 1, 2))
    ]
    return _shuffled(rows, 64)


def products() -> tuple[Split, Split]:
    """Multiplying two numbers of three digits. No two numbers are in both splits, in either order."""

    def ask(a: int, b: int) -> dict[str, Any]:
        return _message("user", f"What is {a} times {b}?")

    example = [ask(12, 34), *_called("calculator", "408", expression="12 * 34"), _message("assistant", "It is 408.")]
    pairs = np.array(list(itertools.combinations(range(100, 1000), 2)))
    random = np.random.RandomState(0)
    chosen = [random.permutation(pair).tolist() for pair in pairs[random.choice(len(pairs), 2200, replace=False)]]
    return _shuffled([{"prompt": [*example, ask(a, b)], "answer": str(a * b)} for a, b in chosen], 200)


def functions() -> tuple[Split, Split]:
    """Short Python functions of one number, with tests."""
    kinds: dict[str, Callable[[int, int], int]] = {
        "x plus {}": lambda x, n: x + n,
        "x minus {}": lambda x, n: x - n,
        "{} minus x": lambda x, n: n - x,
        "x times {}": lambda x, n: x * n,
        "the remainder of x divided by {}": lambda x, n: x % n,
        "the larger of x and {}": max,
        "the smaller of x and {}": min,
        "x squared, plus {}": lambda x, n: x * x + n,
    }
    rows = [
        {
            "question": f"Write a Python function f(x) that returns {words.format(n)}. Give only the code.",
            "tests": [f"assert f({x}) == {rule(x, n)}" for x in (0, 7, 123)],
        }
        for (words, rule), n in itertools.product(kinds.items(), range(2, 100))
    ]
    return _shuffled(rows, 64)


def reasoning_gym_task(name: str, held_out: bool) -> Split:
    """Up to 10,000 training or 200 held-out problems, with no question in both, for the reward of the same name."""
    with needs_extra("reasoning-gym", f"reasoning_gym:{name}"):
        import reasoning_gym.factory
    if name not in (known := reasoning_gym.factory.DATASETS):
        raise UserError(f"reasoning-gym has no task {name!r}.{did_you_mean(name, known)}")
    # An item's seed is the dataset's plus its index, so the two ranges are kept far apart.
    drawn = list(reasoning_gym.create_dataset(name, size=200, seed=2**30))
    # A task may have few questions. Those that were drawn twice are common, and are left to training.
    counts = collections.Counter(row["question"] for row in drawn)
    held = {row["question"]: row for row in [row for row in drawn if counts[row["question"]] == 1] or drawn[:1]}
    if held_out:
        return list(held.values())
    return [row for row in reasoning_gym.create_dataset(name, size=10_000, seed=0) if row["question"] not in held]


TASKS: dict[str, Task] = {
    "largest": largest,
    "largest_demonstrations": _recast(lambda _, right, wrong: [{"completion": _reply(right)}]),
    "largest_pairs": _recast(lambda _, right, wrong: [{"chosen": _reply(right), "rejected": _reply(wrong)}]),
    "largest_comparisons": _recast(_comparison),
    "largest_labels": _recast(
        lambda _, right, wrong: [{"completion": _reply(x), "label": x == right} for x in (right, wrong)]
    ),
    "largest_steps": _recast(lambda numbers, right, wrong: [_steps(numbers, right), _steps(numbers, wrong)]),
    "env:reset": _repeated(""),
    "env:guess_number": _repeated(
        "Guess my number, from 1 to 10. I will say if it is higher or lower. Give only a number."
    ),
    "env:wordle": _repeated(
        "Let's play Wordle. Guess my word of five letters. I will mark each letter G (right place), Y (elsewhere in "
        "the word) or X (not in it). Give only your guess."
    ),
    "env:counter": counter,
    "env:calculator": products,
    "env:coding": functions,
}
