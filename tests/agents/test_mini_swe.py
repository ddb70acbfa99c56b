"""mini-swe-agent over litellm, by the manual's example, with its commands in a real sandbox."""

import pytest

from tests import tiny
from tests.agents.cued import assert_answered, call, play

RIGHT = "<think>Bash can.</think>I will write it.\n" + call("bash", command="echo $((6 * 7)) | tee answer; pwd")
WRONG = call("bash", command="echo $((6 + 7)) | tee answer; pwd")
SUBMIT = call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
REPLIES = {"Please solve": [RIGHT, WRONG], "<tool_response>": [SUBMIT, f"Done.\n{SUBMIT}"]}
ROW = {"question": "Write 6 times 7 to the file `answer`.", "check": "grep -x 42 answer"}
SETTINGS = {"agent__function": f"{tiny.ROOT}/examples/mini_swe.py:agent", "rollout__group_size": 3}
SETTINGS |= {"batch__micro_tokens": 4608, "data__max_prompt_tokens": 4500}


def test_an_episode_is_one_sequence_and_its_commands_earn_its_reward(tmp_path):
    episodes = play(tmp_path, REPLIES, ROW, **SETTINGS)
    assert_answered(episodes)
    assert {len(own) for own in episodes} == {1}
    for [line] in episodes:
        command, last = line["replies"]
        assert f'"output": "{42 if command == RIGHT else 13}\\n/workspace\\n"' in line["text"] and SUBMIT in last
        assert line["reward"] == (command == RIGHT)
    assert {line["reward"] for [line] in episodes} == {0, 1}


@pytest.mark.wide
def test_a_reply_that_it_drops_for_having_no_call_is_a_sequence_of_its_own(tmp_path):
    replies = {"Please solve": ["Hmm.", "Well."], "Tool call error": [RIGHT, WRONG], "<tool_response>": [SUBMIT]}
    episodes = play(tmp_path, replies, ROW, **SETTINGS | {"batch__micro_tokens": 5632, "data__max_prompt_tokens": 5500})
    assert_answered(episodes)
    for dropped, main in episodes:
        [words], (command, last) = dropped["replies"], main["replies"]
        assert words not in main["text"] and last == SUBMIT and dropped["reward"] == (command == RIGHT)


@pytest.mark.wide
def test_litellm_knows_a_full_context_and_does_not_try_again(tmp_path):
    flood = call("bash", command="seq 1000")
    episodes = play(tmp_path, REPLIES | {"Please solve": [RIGHT, flood]}, ROW, **SETTINGS, env__episode_seconds=60)
    assert {(x["replies"][0], x["ending"]) for [x] in episodes} == {(RIGHT, "answer"), (flood, "tokens")}
    assert all("ContextWindowExceededError" in x["error"] for [x] in episodes if x["ending"] == "tokens")
