"""Each family's calls and thoughts, through its real chat templates and wherever a reply is read or written."""

import functools
import importlib.metadata
import itertools
import json
import re
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_llm
from jaxrl_llm import UserError, cli
from jaxrl_llm.data.chat.prompts import Prompt, PromptEncoder
from jaxrl_llm.data.chat.replies import ReplyEncoder
from jaxrl_llm.data.formats import offline_rows
from jaxrl_llm.data.formats.layouts import Layout
from jaxrl_llm.data.formats.rows import make_row
from jaxrl_llm.data.stream import SkipRow
from jaxrl_llm.envs import Call
from jaxrl_llm.envs.tools import FunctionTool
from jaxrl_llm.rewards.interface import RewardConfig
from jaxrl_llm.rewards.loading import load_rewards
from jaxrl_llm.rollouts.runner import EpisodeRunner
from jaxrl_llm.sampling.sampler import Completion, SamplingParams
from tests import tiny
from tests.endpoint import scripted as endpoint
from tests.envs.scripted import Scripted, observations, tokenizer

FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")


def wide_bars(text):
    return re.sub(r"<\|([\w ]+)\|>", lambda x: f"<\uff5c{x[1]}\uff5c>".replace(" ", "\u2581"), text)


class Family(NamedTuple):
    """As its models write. The first stop token is the tokenizer's EOS."""

    stops: tuple[str, ...]
    special: tuple[str, ...]
    plain: tuple[str, ...]  # tokens that are not special
    call: str  # of add(1, 2), up to its stop token
    answer: str  # with %s for its words
    thought: str = "<think>%s</think>"


HARMONY = Family(
    ("<|return|>", "<|call|>", "<|endoftext|>"),
    ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
    (),
    ' to=functions.add<|channel|>commentary json<|message|>{"a": 1, "b": 2}<|call|>',
    "<|channel|>final<|message|>%s<|return|>",
    "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
)
GEMMA = Family(
    ("<eos>", "<turn|>", "<|tool_response>"),
    (
        *(x % y for x in ("<|%s>", "<%s|>") for y in ("channel", "tool", "tool_call")),
        "<|turn>",
        "<tool_response|>",
        "<|think|>",
        '<|"|>',
    ),
    (),
    "<|tool_call>call:add{a:1,b:2}<tool_call|><|tool_response>",
    "%s<turn|>",
    "<|channel>thought\n%s\n<channel|>",
)
GLM47 = Family(
    ("<|endoftext|>", "<|user|>", "<|observation|>"),
    ("[gMASK]", "<sop>", "<|system|>", "<|assistant|>"),
    ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<tool_response>", "</tool_response>"),
    "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value><arg_key>b</arg_key><arg_value>2</arg_value>"
    "</tool_call><|observation|>",
    "%s<|user|>",
)
GLM45 = GLM47._replace(
    call=re.sub("(?=<tool_call|<arg_|</tool_call)", "\n", GLM47.call),
    answer="\n%s<|user|>",
    thought="\n<think>%s</think>",
)
DEEPSEEK_TOOLS = [f"{x} {y}" for x in ("calls", "call", "outputs", "output") for y in ("begin", "end")] + ["sep"]
DEEPSEEK = Family(
    (wide_bars("<|end of sentence|>"),),
    tuple(wide_bars(f"<|tool {x}|>") for x in DEEPSEEK_TOOLS),  # the harder case, if they are special
    (wide_bars("<|User|>"), wide_bars("<|Assistant|>")),
    wide_bars(
        '<|tool calls begin|><|tool call begin|>function<|tool sep|>add\n```json\n{"a": 1, "b": 2}\n```'
        "<|tool call end|><|tool calls end|><|end of sentence|>"
    ),
    wide_bars("%s<|end of sentence|>"),
)
DEEPSEEK31 = DEEPSEEK._replace(
    call=wide_bars(
        '<|tool calls begin|><|tool call begin|>add<|tool sep|>{"a": 1, "b": 2}'
        "<|tool call end|><|tool calls end|><|end of sentence|>"
    )
)
OLMO = Family(
    ("<|endoftext|>", "<|im_end|>"),
    ("<|im_start|>", "<function_calls>", "</function_calls>"),  # as above
    ("<functions>", "</functions>"),
    "<function_calls>add(a=1, b=2)</function_calls><|im_end|>",
    "%s<|im_end|>",
)
FAMILIES = {
    "gptoss": HARMONY,
    "glm4moe": GLM45,
    "glm4_7": GLM47,
    "deepseekv3": DEEPSEEK._replace(thought="<think>\n%s\n</think>\n\n"),
    **dict.fromkeys(("deepseekv3_v2", "deepseekv3_v3", "deepseekv3_v4"), DEEPSEEK),
    **dict.fromkeys(("deepseekv3_v5", "deepseekv3_v6"), DEEPSEEK31),
    **dict.fromkeys(("gemma4", *(f"gemma4_v{n}" for n in range(2, 11))), GEMMA),
    **dict.fromkeys(("olmo3_instruct", "olmo3_instruct_v2", "olmo3_instruct_v3"), OLMO),
}
NARROW = ("gptoss", "glm4moe", "glm4_7", "deepseekv3_v2", "deepseekv3_v5", "gemma4_v10", "olmo3_instruct")
NO_RESULTS = ("gemma4_v2", "gemma4_v6")  # they write a tool's message as a turn, which the later ones put right
THINKERS = ["gptoss", "glm4moe", "glm4_7", *(x for x in FAMILIES if x.startswith("gemma4") and x not in NO_RESULTS)]
THINKING = {"enable_thinking": True}
ASKED = {"role": "user", "content": "Go."}


def each(names=FAMILIES, but=()):
    cases = [pytest.param(x, marks=[pytest.mark.wide] * (x not in NARROW)) for x in names if x not in but]
    return pytest.mark.parametrize("name", cases)


@functools.cache
def tokens_of(name):
    family = FAMILIES[name]
    tokens = tokenizer.__wrapped__((FOLDER / f"{name}.jinja").read_text(), family.stops + family.special)
    tokens.add_tokens(list(family.plain))
    return tokens


def stops_of(name):
    return tuple(tokens_of(name).convert_tokens_to_ids(list(FAMILIES[name].stops)))


@functools.cache
def encoder_of(name):
    return PromptEncoder(tokens_of(name), len(tokens_of(name)), stops_of(name))


def ids_of(name, text):
    return tokens_of(name).encode(text, add_special_tokens=False)


def rendered(name, chat, tools=None, for_reply=True, **arguments):
    """By transformers alone, with the messages as this template wants them."""

    def spelt(message):
        message = dict(message)
        if name.startswith("deepseek") and "tool_calls" in message:
            functions = [
                x["function"] | {"arguments": json.dumps(x["function"]["arguments"])} for x in message["tool_calls"]
            ]
            message["tool_calls"] = [{"type": "function", "function": x} for x in functions]
        return message

    return tokens_of(name).apply_chat_template(
        list(map(spelt, chat)), tools, add_generation_prompt=for_reply, tokenize=False, **arguments
    )


def calling(*calls, **more):
    listed = [
        {"type": "function", "id": f"id{n}", "function": {"name": x[0], "arguments": x[1]}} for n, x in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed} | more


def result(text):
    return {"role": "tool", "name": "add", "tool_call_id": "id0", "content": text}


def after(prompt, name, thought, rest):
    """A reply, of which the prompt may have written the start."""
    opening, closing = FAMILIES[name].thought.split("%s")
    if prompt.rstrip().endswith(opening.strip()):
        return thought + closing + rest
    return (opening + thought + closing) * bool(thought) + rest


def play(name, replies, env=(), tools=(), **row):
    """`replies` are each a thought and the rest, or ids."""
    table = Scripted(env, tools, tokens_of(name), stops=stops_of(name))
    table.envs.max_prompt_tokens = 4000

    class Replies:
        def __getitem__(self, turn):
            return ids_of(name, after(table.text(table.requests[-1].prompt_ids), name, *replies[turn]))

    return table.run_all(Replies(), [row])[0], table


def add(a: int, b: int) -> int:
    return a + b


ADD = "add", {"a": 1, "b": 2}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}]

PIECES = [
    *"\"'\\{}[](),:=é😀# \n\t",
    *("007", "5", "-1.5e3", "true", "None", "null", "\\n", "```", "to=x", "a=1", "f(b=2)", "</think>", "<think>"),
    *("<tool_call>", "</arg_value> x", "</function_calls>", "<tool_call|>", "<|end|> x", "<|message|>"),
    wide_bars("<|tool call end|><|tool call begin|>"),
]
STRINGS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
KEYS = st.sampled_from(["a", "from", "Max-Age", "é", "true", "two_words", "1"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
ARGUMENTS = st.dictionaries(KEYS, VALUES, max_size=4)


@each(but=["deepseekv3_v3"])  # which can't write a call
@settings(max_examples=40)
@given(arguments=st.lists(ARGUMENTS, min_size=1, max_size=3))
def test_any_arguments_come_back_from_the_templates_own_text(name, arguments):
    calls = [Call(*x) for x in zip(("f", "get-time", "files.read"), arguments, strict=False)]
    calls = calls[:1] if name == "gptoss" else calls  # whose reply ends with its first call
    tools = [
        {
            "function": {
                "name": x.name,
                "parameters": {"properties": {k: {"type": "string"} for k, v in x.args.items() if isinstance(v, str)}},
            }
        }
        for x in calls
    ]
    whole = rendered(name, [ASKED, calling(*calls)], for_reply=False).partition("Go.")[2]
    reply = re.sub(r"(?s)\A.*?(assistant(\|>)?|Assistant.>|model\n)", "", whole)
    found = encoder_of(name).template.parser(reply, tools)
    assert json.dumps(found, sort_keys=True, default=str) == json.dumps(calls, sort_keys=True)  # 1 is not True


@each()
def test_two_rounds_of_calls_have_the_ids_that_the_template_gives_the_whole_chat(name):
    family, why = FAMILIES[name], "Why" * (name in THINKERS)
    replies = [(why, family.call), (why, family.call), (why, family.answer % "It is 3.")]
    episode, table = play(name, replies, tools=[add], chat_template_kwargs=THINKING)
    assert [x["role"] for x in episode.messages] == ["assistant", "tool"] * 2 + ["assistant"]
    assert observations(episode) == ["3", "3"] and episode.text.endswith("It is 3.")
    sampled = [x for x, mask in zip(episode.completion_ids, episode.loss_mask, strict=True) if mask]
    prompts = [table.text(x.prompt_ids) for x in table.requests]
    assert table.text(sampled) == "".join(after(x, name, *y) for x, y in zip(prompts, replies, strict=True))
    if name in NO_RESULTS:
        assert prompts[1].endswith("<|tool_response>\n<|turn>tool\n3<turn|>\n<|turn>model\n")
    elif family.call == DEEPSEEK.call:  # some of these templates go wrong in a second round
        between = wide_bars("<|tool outputs begin|><|tool output begin|>3<|tool output end|><|tool outputs end|>")
        assert prompts[2].endswith((family.call + between) * 2) and family.call[:40] in prompts[0]
    else:
        turn = [calling(ADD, **({"reasoning_content": why} if why else {})), result("3")]
        expected = rendered(name, [ASKED, *turn, *turn], TOOLS, **THINKING).partition("Go.")[2]
        assert table.requests[2].prompt_ids[-len(ids_of(name, expected)) :] == ids_of(name, expected)


@each(but=["gptoss", "deepseekv3_v3", *NO_RESULTS])
def test_several_calls_in_a_reply_are_each_answered_under_their_own_name(name):
    def negate(a: int) -> int:
        return -a

    called = calling(ADD, ("negate", {"a": 7}))
    [(_, reply)] = trained(name, [ASKED, called])
    table = Scripted(tools=[add, negate], tokens=tokens_of(name), stops=stops_of(name))
    episode = table.run(ids_of(name, reply), "")
    results = result("3"), result("-7") | {"name": "negate", "tool_call_id": "id1"}
    assert observations(episode) == ["3", "-7"]
    between = table.text([x for x, mask in zip(episode.completion_ids, episode.loss_mask, strict=True) if not mask])
    assert "-7" in between and rendered(name, [ASKED, called, *results]).endswith(between)


@each()
def test_a_game_of_text_gets_only_answers_and_keeps_their_thoughts(name):
    family = FAMILIES[name]
    replies = [("Is it 7?", family.answer % "3"), ("Is it 3?", family.answer % "7")]
    episode, table = play(name, replies, "guess_number", number=7, chat_template_kwargs=THINKING)
    assert episode.transcript["turn_rewards"] == [0, 1]
    chat = [ASKED, {"role": "assistant", "content": "REPLY"}, episode.messages[1]]
    ending = rendered(name, chat, **THINKING).partition("REPLY")[2]
    ending = ending.replace("<|end|>", "<|return|>", 1)  # as gpt-oss was sampled
    first, second = (table.text(x.prompt_ids) for x in table.requests)
    assert second == first + after(first, name, "Is it 7?", family.answer.partition("%s")[0] + "3") + ending


@pytest.mark.parametrize(
    ("name", "stop", "following"),
    [
        ("glm4_7", "<|user|>", "<|observation|><tool_response>3"),
        ("glm4_7", "", "<|observation|><tool_response>3"),
        ("gemma4_v10", "<turn|>", "<|tool_response>response:add{"),
        ("gemma4_v10", "", "<|tool_response>response:add{"),
        ("gptoss", "", "<|call|><|start|>functions.add "),
        ("olmo3_instruct", "<|endoftext|>", "\n<|im_start|>environment\n3"),
    ],
)
def test_a_result_has_its_header_however_the_call_ended(name, stop, following):
    call = FAMILIES[name].call.rpartition("<|")[0] + stop
    episode, table = play(name, [("", call), ("", FAMILIES[name].answer % "3")], tools=[add])
    assert call + following in table.text(episode.completion_ids)


@each(NARROW)
def test_a_malformed_call_is_answered_and_a_result_cannot_pass_for_tokens(name):
    family = FAMILIES[name]
    tricky = "".join(family.stops + family.special + family.plain)

    def add(a: int, b: int) -> str:
        return tricky

    broken = re.sub(r"(:|=|<arg_value>) ?2", " ", family.call)
    episode, table = play(name, [("", broken), ("", family.call), ("", family.answer % "No.")], tools=[add])
    error, text = observations(episode)
    assert error.startswith("Error: malformed tool call") and text == tricky
    added = table.tokenizer.added_tokens_decoder
    runs = itertools.groupby(zip(episode.loss_mask, episode.completion_ids, strict=True), lambda pair: pair[0])
    first, second = ([x for _, x in run if x in added] for is_sampled, run in runs if not is_sampled)
    assert first == second


@pytest.mark.parametrize("name", ["gptoss", "glm4_7", "gemma4_v10"])
def test_a_model_that_would_not_stop_after_a_call_is_refused(name):
    with pytest.raises(UserError, match=r"not a stop token.* Add \d+ to eos_token_id"):
        Scripted(tools=[add], tokens=tokens_of(name)).run("a")


def graded(name, episodes):
    rewards = load_rewards(["last_number", "think_format"], config=RewardConfig(isolation="none"))
    runner = EpisodeRunner(SamplingParams(samples=1, max_new_tokens=99), 0, 0, tokens_of(name), rewards, ["answer"])
    episodes = episodes(runner)
    runner.assign(episodes, runner.score(episodes, runner.scoring()))
    return [(x.text, *x.rewards.values()) for x in episodes]


@each(["gptoss", "gemma4", "gemma4_v10"])
def test_a_thought_on_a_channel_reaches_the_rewards_between_tags(name):
    family, row = (
        FAMILIES[name],
        Layout().read(make_row, 0, "row", {"question": "?", "answer": "4", "chat_template_kwargs": THINKING}),
    )
    unclosed, pad = family.thought.partition("%s")[0], "\n" * (name != "gptoss")
    expected = {
        family.thought % "5?" + family.answer % "4": (f"<think>{pad}5?{pad}</think>4", 1, 1),
        family.thought % "4?" + family.answer % "No": (f"<think>{pad}4?{pad}</think>No", 0, 1),
        family.answer % "4": ("4", 1, 0),
        unclosed + "4": (f"<think>{pad}4", 0, 0),
        unclosed + "</think>4": (f"<think>{pad}<\\/think>4", 0, 0),
    }
    prompts = [Prompt(row, encoder_of(name)(row), 0)] * len(expected)
    results = [[Completion(ids_of(name, text), [], [], "stop")] for text in expected]
    assert graded(name, lambda runner: runner.episodes(prompts, results)) == [*expected.values()]


@pytest.mark.parametrize(
    ("name", "last", "score"), [("gemma4_v10", "3", 0), ("gemma4_v10", "?<channel|>3", 1), ("deepseekv3", "3", 1)]
)
def test_the_last_turns_own_prompt_says_whether_it_began_in_a_thought(name, last, score):
    """Gemma 4's template opens a thought only after a result, and DeepSeek-R1's only before any."""
    table, family = Scripted(tools=[add], tokens=tokens_of(name), stops=stops_of(name)), FAMILIES[name]
    replies = ids_of(name, family.thought % "?" + family.call), ids_of(name, family.answer % last)
    episode = table.run(*replies, answer="3", chat_template_kwargs=THINKING)
    assert observations(episode) == ["3"] and graded(name, lambda _: [episode])[0][1] == score


@each()
def test_the_endpoint_gives_thought_words_and_calls_apart_and_continues_their_ids(name):
    family, why = FAMILIES[name], "Why" * (not name.startswith(("olmo", "deepseekv3_v5", "deepseekv3_v6")))
    words = "<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant" if name == "gptoss" else "Adding."
    replies = iter([words + family.call, family.answer % "It is 3."])

    def agent(row, client):
        ask = functools.partial(endpoint.chat, client, tools=TOOLS, chat_template_kwargs=THINKING)
        reply = ask(ASKED)
        [call] = reply["tool_calls"]
        assert (reply.get("reasoning_content", ""), reply["content"]) == (why, "Adding.")
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ADD
        last = ask(ASKED, reply, {"role": "tool", "tool_call_id": call["id"], "content": "RESULT"})
        assert (last.get("reasoning_content", ""), last["content"].strip()) == (why, "It is 3.")

    def policy(prompt):
        return ids_of(name, after(prompt, name, why, next(replies)))

    script = endpoint.Scripted(policy, tokens_of(name), 4000, 400, stops=stops_of(name))
    episode = script.run(agent)
    played, table = play(
        name, [("", family.call), ("", family.answer % "")], tools=[add], chat_template_kwargs=THINKING
    )
    between = table.text([x for x, mask in zip(played.completion_ids, played.loss_mask, strict=True) if not mask])
    assert not episode.branches and family.call + between.replace("3", "RESULT") in script.text(episode)


def trained(name, messages, **row):
    """Each scored turn, with all that precedes it."""
    row = Layout().read(offline_rows.demonstration, 0, "row", {"messages": messages, "tools": TOOLS} | row)
    found = []
    for example in ReplyEncoder(encoder_of(name)).scored(row)[0]:
        for is_scored, run in itertools.groupby(range(len(example.tokens)), example.loss_mask.__getitem__):
            if is_scored and (places := list(run)):
                found.append([tokens_of(name).decode(x) for x in (example.tokens[: places[0]], example.tokens[places])])
    return found


@each(but=NO_RESULTS)
@pytest.mark.parametrize("thinks", [True, False])
def test_sft_teaches_each_turn_as_the_model_would_write_it(name, thinks):
    family, why = FAMILIES[name], "Why" * (thinks and name in THINKERS)
    thought = {"reasoning_content": why} if why else {}
    chat = [ASKED, calling(ADD, **thought), result("3"), {"role": "assistant", "content": "It is 3."} | thought]
    turns = trained(name, chat, chat_template_kwargs={"enable_thinking": thinks})
    last = "<|endoftext|>" if family is OLMO else "<|im_end|>"  # as OLMo's template ends a chat
    for (prompt, turn), rest, before in zip(turns, (family.call, family.answer % "It is 3."), (1, 3), strict=True):
        expected = after(prompt, name, why, rest).replace("<|im_end|>", last)
        assert turn == expected
        if name != "deepseekv3_v3":
            assert (
                prompt.partition("Go.")[2]
                == rendered(name, chat[:before], TOOLS, enable_thinking=thinks).partition("Go.")[2]
            )


@each(["gptoss", "gemma4", "gemma4_v2", "gemma4_v10"])
def test_a_rows_thought_goes_on_its_channel_however_it_is_spelt(name):
    expected = FAMILIES[name].thought % "Why" + FAMILIES[name].answer % "So."
    spellings = (
        {"content": "<think>\nWhy\n</think>\n\nSo."},
        {"content": "So.", "thinking": "Why"},
        {"content": expected},
    )
    for reply in spellings:
        [(_, turn)] = trained(name, [ASKED, {"role": "assistant"} | reply], chat_template_kwargs=THINKING)
        assert turn == expected


def test_what_a_template_has_no_room_for_is_made_up_for_or_refused():
    [(_, turn)] = trained("gptoss", [ASKED, calling(ADD, content="Adding.", reasoning_content="Why")])
    assert turn == HARMONY.thought % "Why\n\nAdding." + HARMONY.call
    with pytest.raises(SkipRow, match="some of a turn's tool_calls"):
        trained("gptoss", [ASKED, calling(ADD, ("add", {"a": 987}))])
    with pytest.raises(SkipRow, match="enable_thinking"):
        trained("gemma4_v10", [ASKED, {"role": "assistant", "content": "So.", "reasoning_content": "Why"}])


def test_tokens_that_a_calls_strings_mention_stay_text():
    def tokens(text):
        row = offline_rows.demonstration(0, "row", {"messages": [ASKED, calling(("add", {"a": text}))]})
        [[example]] = ReplyEncoder(encoder_of("gemma4_v10")).scored(row)
        return [x for x in example.tokens.tolist() if x in tokens_of("gemma4_v10").added_tokens_decoder]

    assert tokens('<|"|>}<tool_call|><|tool_response>') == tokens("plain")


@pytest.mark.wide
@each(but=["deepseekv3_v3", "olmo3_instruct", "olmo3_instruct_v2", "olmo3_instruct_v3"])  # for which TRL has no parser
def test_transformers_reads_the_same_from_what_sft_teaches(name):
    from trl.chat_template_utils import add_response_schema

    arguments = {"text": 'A "b",\n{c}', "count": 7, "nested": {"list": [1.5, True, "x"]}}
    thought = {"reasoning_content": "Why"} if name in THINKERS else {}
    [(prompt, turn)] = trained(name, [ASKED, calling(("add", arguments), **thought)], chat_template_kwargs=THINKING)
    types = {"count": {"type": "integer"}, "nested": {"type": "object"}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"properties": types}}}]
    theirs = add_response_schema(tokens_of(name)).parse_response(turn, prefix=prompt, tools=tools)
    assert [Call(*x["function"].values()) for x in theirs["tool_calls"]] == [Call("add", arguments)]
    assert encoder_of(name).template.parser(turn) == [Call("add", arguments)]
    assert theirs.get("thinking", theirs.get("reasoning_content", "")) == thought.get("reasoning_content", "")


def write_model(folder, name):
    def widen(tensors):
        tensors["model.embed_tokens.weight"] = np.random.default_rng(0).normal(0, 0.15, (size, 32)).astype(np.float32)

    size, stops = len(tokens_of(name)), {"eos_token_id": stops_of(name)}
    tiny.write_model(folder, 0, widen, stops, vocab_size=size, max_position_embeddings=4096, **stops)
    tokens_of(name).save_pretrained(folder)
    return folder


@pytest.mark.wide
def test_a_model_that_sft_taught_a_call_makes_it_in_an_episode(tmp_path):
    name, thought, question = "gemma4_v10", {"reasoning_content": "Why"}, {"question": "Go.", "answer": "3"}
    chat = [ASKED, calling(ADD, **thought), result("3"), {"role": "assistant", "content": "3"} | thought]
    rows = [{"messages": chat, "tools": FunctionTool(add).tools}]
    shared = {
        "data.chat_template_kwargs": json.dumps(THINKING),
        "data.max_prompt_tokens": 900,
        "data.date": "2026-01-01",
    }
    shared |= {"batch.size": 1, "batch.micro_tokens": 1024, "mesh.data": 1, "mesh.fsdp": 1, "mesh.context": 4}
    config = jaxrl_llm.get_config("sft")
    learning = {"steps": 200, "optimizer.learning_rate": 1e-2, "data.eval": "", "checkpoint.every": 0}
    tiny.change(
        config,
        model__name=str(write_model(tmp_path / "model", name)),
        workdir=str(tmp_path / "sft"),
        **shared | learning,
    )
    taught = jaxrl_llm.fit(config, train_data=rows).export
    sampling = {"steps": 1, "rollout.max_new_tokens": 200, "rollout.temperature": 0.1, "rollout.group_size": 2}
    config = tiny.config(taught, tmp_path / "rl", **shared | sampling, reward__functions="last_number,think_format")
    for episode in tiny.rollouts(jaxrl_llm.fit(config, tools=[add], train_data=[question]).workdir):
        called, answered, last = episode["messages"]
        assert tuple(called["tool_calls"][0]["function"].values()) == ADD and answered["content"] == "3"
        assert re.fullmatch(r"(<think>)?Why\s*</think>3", last["content"]) and episode["reward"] == 2


@pytest.mark.parametrize("name", ["gptoss", pytest.param("gemma4_v10", marks=pytest.mark.wide)])
def test_check_plays_typed_replies(name, tmp_path, capsys):
    family, folder = FAMILIES[name], write_model(tmp_path / "model", name)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "1 + 2?", "answer": "3"}))
    settings = {
        "model.name": folder,
        "data.train": tmp_path / "rows.jsonl",
        "data.eval": "",
        "env.tools": f"{__file__}:add",
    }
    settings |= {"data.max_prompt_tokens": 1500, "reward.functions": "last_number"}
    replies = family.thought % "Add." + family.call, family.answer % "3"
    flags = [*(f"--config.{k}={v}" for k, v in settings.items()), *(f"--completion={x}" for x in replies)]
    assert cli.main(["check", "--config=grpo", *flags]) == 0
    assert cli.main(["check", "--config=grpo", *flags[:-2], "--row=0"]) == 0
    shown = capsys.readouterr().out
    assert re.search("Between two replies.*add.*OBSERVATION", shown) and "tool: '3'" in shown
    assert re.search(r"assistant: '<think>.*Add\..*</think>", shown) and "Total reward: 1.0" in shown
