"""Which ids a request is sampled from, and which sequences an episode has."""

import concurrent.futures
import json
import random
import time

import hypothesis
import pytest
from hypothesis import strategies as st

from jaxrl_llm.rollouts.examples import as_example
from jaxrl_llm.rollouts.metrics import episode_metrics
from jaxrl_llm.rollouts.records import episode_records
from tests.endpoint.scripted import TOOLS, Scripted, ask, chat, said
from tests.envs.scripted import END, call

ASKED = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format


def test_a_continued_chat_keeps_the_sampled_ids_where_its_text_has_others():
    def agent(row, client):
        chat(client, said("a"), chat(client, said("a")) | {"annotations": [], "refusal": None}, said("b"))

    episode = (script := Scripted()).run(agent)
    sun = [*script.spelt("sun"), *script.ids(END)]
    assert len(sun) == 4 and len(script.ids("sun")) == 1
    between = script.ids("\n" + ASKED("b"))
    assert (episode.prompt_ids, episode.completion_ids) == (script.ids(ASKED("a")), sun + between + sun)
    assert episode.loss_mask == [1] * 4 + [0] * len(between) + [1] * 4 and not episode.branches
    assert script.requests[1].prompt_ids == episode.prompt_ids + sun + between
    assert episode.row.prompt == [said("a")]
    assert episode.messages == [said("sun", "assistant"), said("b"), said("sun", "assistant")]


@pytest.mark.parametrize(
    ("change", "sequences"),
    [
        (lambda reply: reply, 1),
        (lambda reply: said(reply["content"] + " \n", "assistant"), 1),
        (lambda reply: said([{"type": "text", "text": reply["content"]}], "assistant"), 1),
        (lambda reply: reply | {"reasoning_content": "another"}, 2),
        (lambda reply: reply | {"content": "moon"}, 2),
    ],
)
def test_only_an_edited_reply_begins_another_sequence(change, sequences):
    def agent(row, client):
        reply = chat(client, said("a"))
        assert (reply["reasoning_content"], reply["content"]) == ("why", "sun")
        chat(client, said("a"), change(reply), said("b"))

    episode = (script := Scripted(lambda _: "<think>why</think>sun")).run(agent)
    assert len(episode.sequences) == sequences
    assert script.text(episode).count("why") == 3 - sequences  # the template would strip the first


def test_calls_are_read_and_their_results_continue_the_ids():
    def agent(row, client):
        [choice] = ask(client, messages=[said("a")], tools=TOOLS)["choices"]
        reply, (first, second) = choice["message"], choice["message"]["tool_calls"]
        assert (choice["finish_reason"], reply["content"]) == ("tool_calls", "So") and first["id"] != second["id"]
        assert first["function"] == {"name": "add", "arguments": '{"a": 1, "b": 2}'}
        first["function"] |= {"arguments": '{"b":2,"a":1}', "parsed_arguments": {"a": 1, "b": 2}}
        results = [said(x, "tool") | {"tool_call_id": y["id"]} for x, y in (("3", first), (END, second))]
        assert chat(client, said("a"), reply, *results, tools=TOOLS) == said("3", "assistant")

    calls = "So " + call("add", '{"a":1, "b":2}') + call("add")
    episode = (script := Scripted(lambda text: "3" if "<|im_start|>tool" in text else calls)).run(agent)
    assert not episode.branches and script.sampled(episode) == f"{calls}{END}3{END}"
    assert episode.completion_ids.count(script.tokenizer.eos_token_id) == 4  # a result's own stays text
    assert [x.get("name") for x in episode.messages] == [None, "add", "add", None]
    assert episode_metrics([episode])["env/tool_calls"] == 2


@pytest.mark.parametrize(
    ("text", "options", "calls"),
    [
        (call("add") * 2, {"parallel_tool_calls": False}, 1),
        (call("add"), {"tool_choice": "none"}, 0),
        (call("add"), {"tools": []}, 0),
        (call("add") + call("add", "{"), {}, 0),
        (f"<think>{call('add')}", {}, 0),
    ],
)
def test_what_is_not_a_call(text, options, calls):
    def agent(row, client):
        assert len(chat(client, said("a"), **{"tools": TOOLS} | options).get("tool_calls", ())) == calls

    Scripted(lambda _: text).run(agent)


def test_a_summary_a_helper_and_a_discarded_choice_are_sequences_of_one_episode():
    def agent(row, client):
        first = chat(client, said("a"))
        choices = ask(client, messages=[said("a"), first, said("b")], n=2)["choices"]
        chat(client, said("help", "system"), said("c"))
        chat(client, said("a"), first, said("b"), choices[1]["message"], said("d"))
        return 0.5

    words = iter("12345")
    episode = (script := Scripted(lambda _: next(words))).run(agent)
    assert script.sampled(episode) == f"1{END}3{END}5{END}"
    by_text = {x.text: x for x in episode.branches}
    assert {text: script.sampled(x) for text, x in by_text.items()} == {"2": f"2{END}", "4": f"4{END}"}
    assert by_text["2"].row.prompt == [said("a"), said("1", "assistant"), said("b")]
    assert by_text["2"].prompt_ids == script.requests[1].prompt_ids
    lines = list(episode_records([episode]))
    assert [(x["episode"], x["reward"]) for x in lines] == [(0, 0.5)] * 3 and lines[-1]["completion"] == "5"
    metrics = episode_metrics([episode])
    assert [metrics[x] for x in ("rollout/length", "env/turns", "env/sequences")] == [10, 5, 3]
    assert episode.transcript["branch_tokens"] == 4


@hypothesis.given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 2), st.booleans()), min_size=1, max_size=6))
def test_each_sampled_token_is_trained_once_in_the_context_it_had(steps):
    """Each request goes on from any earlier chat, perhaps without that one's first turns."""
    served = []

    def agent(row, client):
        chats = [[]]
        for number, (pick, n, forgets) in enumerate(steps):
            messages = [*chats[pick % len(chats)][2 * forgets :], said(f"sun{number}")]
            answer = ask(client, messages=messages, n=n, return_token_ids=True)
            chats += ([*messages, x["message"]] for x in answer["choices"])
            served.extend((answer["prompt_token_ids"], x["token_ids"]) for x in answer["choices"])

    words = random.Random(0)
    episode = Scripted(lambda _: words.choice(["sun", "su n", ""])).run(agent)
    assert sorted((x.prompt_ids, x.completion_ids) for x in episode.turns) == sorted(served)
    sequences = as_example(episode).sequences()
    scored = sorted(x.tokens[: at + 1].tolist() for x in sequences for at in x.targets_at)
    assert scored == sorted(prompt + ids[: n + 1] for prompt, ids in served for n in range(len(ids)))
    for x in sequences:
        assert x.values["sampler_logprobs"] == pytest.approx(-x.tokens[x.targets_at] / 100)


def test_the_order_in_which_requests_arrive_changes_no_draw_and_no_sequence():
    def run(delays):
        def helper(client, word, delay):
            time.sleep(delay)
            return chat(client, said(word))

        def agent(row, client):
            with concurrent.futures.ThreadPoolExecutor() as pool:
                list(pool.map(helper, [client] * 3, "abc", delays))
            chat(client, said("end"))

        lines = list(episode_records([(script := Scripted()).run(agent)]))
        return [x.key for x in script.requests], sorted(map(json.dumps, lines))

    (keys, lines), (other_keys, other_lines) = run([0, 0.1, 0.2]), run([0.2, 0.1, 0])
    assert keys != other_keys and {*keys} == {*other_keys} and len({*keys}) == 4 and lines == other_lines


def complete(client, prompt, **options):
    return ask(client, "/completions", prompt=prompt, **options)["choices"][0]


def test_a_text_that_goes_on_after_its_stop_string_keeps_the_sampled_ids():
    def agent(row, client):
        choice = complete(client, "Q:", stop="\nO:")
        assert (choice["text"], choice["finish_reason"]) == ("sun", "stop")
        complete(client, "Q:sun\nO: 4\n", max_tokens=3)

    episode = (script := Scripted(lambda _: "sun\nO: made up")).run(agent)
    assert episode.completion_ids == script.spelt("sun\nO: 4\nsun") and not episode.branches
    assert episode.finish_reason == "length"


def test_a_text_that_leaves_out_the_stop_token_keeps_the_ids_before_it():
    def agent(row, client):
        complete(client, "Q:" + complete(client, "Q:")["text"] + " and")

    episode = (script := Scripted()).run(agent)
    assert episode.prompt_ids == script.spelt("Q:sun and") and episode.row.prompt == "Q:sun and"
    assert [script.sampled(x) for x in episode.sequences] == [f"sun{END}"] * 2


def test_prompts_may_be_token_ids():
    def agent(row, client):
        first = complete(client, [5, 6], return_token_ids=True)
        choices = ask(client, "/completions", prompt=[[5, 6, *first["token_ids"], 7], [8]])["choices"]
        assert [x["index"] for x in choices] == [0, 1]

    episode = Scripted().run(agent)
    assert [(x.prompt_ids, x.loss_mask) for x in episode.sequences] == [
        ([8], [1] * 4),
        ([5, 6], [1] * 4 + [0] + [1] * 4),
    ]


def test_a_completion_that_is_continued_with_nothing_between_is_a_sequence_of_its_own():
    """A logits processor counts positions from the start of each run of the loss mask."""

    def agent(row, client):
        complete(client, "Q:" + complete(client, "Q:", max_tokens=2)["text"], max_tokens=2)

    episode = (script := Scripted()).run(agent)
    assert [(x.prompt_ids, x.loss_mask) for x in episode.sequences] == [
        (script.spelt(x), [1, 1]) for x in ("Q:", "Q:su")
    ]


def test_rewrites_are_in_their_order_and_a_retry_continues_the_latest_reply():
    def agent(row, client):
        for word in "01234":
            chat(client, said(word))
        chat(client, said("4"))
        chat(client, said("4"), said("ok", "assistant"), said("on"))

    numbers = iter(range(9))
    episode = Scripted(lambda _: f"<think>{next(numbers)}</think>ok").run(agent)
    assert [x.messages[0]["content"][7] for x in episode.sequences] == list("012345")


def test_a_seed_tells_equal_requests_apart_in_any_order():
    def turns(seeds):
        (script := Scripted()).run(lambda row, client: [chat(client, said("a"), seed=x) for x in seeds])
        return [request.key.turn for request in script.requests]

    assert turns([1, 2]) == turns([2, 1])[::-1]
