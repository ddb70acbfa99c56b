"""The OpenAI Agents SDK, by the manual's example."""

import agents
import pytest

from tests import tiny
from tests.agents.cued import assert_answered, call, play

HAND_OFFS = [call("transfer_to_clerk"), f"<think>Not mine.</think>One moment.\n{call('transfer_to_clerk')}"]
# Each with the results of its calls.
CALLS = {
    call("multiply", a=6, b=7): ["6 * 7 = 42"],
    f"<think>Easy.</think>Let me see.\n{call('multiply', b=6, a=8)}": ["8 * 6 = 48"],
    f"{call('multiply', a=2, b=3)}\n{call('multiply', a=7, b=6)}": ["2 * 3 = 6", "7 * 6 = 42"],
}
REPLIES = {"Hand arithmetic": HAND_OFFS, "Work it out": list(CALLS), "=": ["It is 42.", "It is 48."]}
ROW = {"question": "What is 6 times 7?", "answer": "42"}


@pytest.mark.parametrize("streams", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_a_hand_off_begins_a_sequence_and_a_tools_result_continues_it(streams, tmp_path, monkeypatch):
    async def run_streamed(*arguments):
        result = agents.Runner.run_streamed(*arguments)
        assert "handoff_occured" in [x.name async for x in result.stream_events() if x.type == "run_item_stream_event"]
        return result

    if streams:
        monkeypatch.setattr(agents.Runner, "run", run_streamed)
    episodes = play(tmp_path, REPLIES, ROW, agent__function=f"{tiny.ROOT}/examples/hand_off.py:agent")
    assert_answered(episodes)
    assert {len(own) for own in episodes} == {2}
    for desk, clerk in episodes:
        [hand_off], (called, answer) = desk["replies"], clerk["replies"]
        assert hand_off in HAND_OFFS and "multiply" not in desk["text"]
        assert '<tool_response>\n{"assistant": "clerk"}\n</tool_response>' in clerk["text"]
        answered = "".join(f"\n<tool_response>\n{x}\n</tool_response>" for x in CALLS[called])
        assert f"{called}<|im_end|>\n<|im_start|>user{answered}<|im_end|>\n" in clerk["text"]
        assert desk["reward"] == clerk["reward"] == ("42" in answer)
    assert {x for own in episodes for line in own for x in line["replies"]} == {x for y in REPLIES.values() for x in y}
