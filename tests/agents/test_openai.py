"""The `openai` client, in each of the ways that it is used."""

import json
import shlex
import sys

import openai
import pydantic
import pytest

from tests.agents.cued import assert_answered, call, play


class Add(pydantic.BaseModel):
    a: int
    b: int


TOOLS = [openai.pydantic_function_tool(Add, name="add")]
# Each with the results of its calls.
CALLS = {
    call("add", a=1, b=2): [3],
    f"Let me see.\n\n{call('add', b=3, a=2)}\n": [5],
    f"<think>Twice.</think>{call('add', a=4, b=4)}\n{call('add', a=5, b=6)}": [8, 11],
}
ANSWERS = [" It is 3. ", "<think>\nSo.\n</think>\n\nIt is 5.", "It is é.\n"]
REPLIES = {"Add up": list(CALLS), "<tool_response>": ANSWERS}
ROW = {"question": "Add up."}


def results(reply):
    sums = {x.id: sum(json.loads(x.function.arguments).values()) for x in reply.tool_calls or ()}
    return [{"role": "tool", "tool_call_id": name, "content": str(x)} for name, x in sums.items()]


def by_object(api, **request):
    return api.chat.completions.create(**request, temperature=0).choices[0].message


def by_parse(api, **request):
    return api.chat.completions.parse(**request).choices[0].message


def by_stream_helper(api, **request):
    with api.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        done = [x.parsed_arguments for x in stream if x.type == "tool_calls.function.arguments.done"]
        final = stream.get_final_completion()
    assert done == [Add.model_validate_json(x.function.arguments) for x in final.choices[0].message.tool_calls or ()]
    assert final.usage.completion_tokens == 2
    return final.choices[0].message


def assert_one_sequence_with_real_calls(episodes, answers):
    assert_answered(episodes)
    assert {len(own) for own in episodes} == {1}
    for [line] in episodes:
        called, *rest = line["replies"]
        assert len(rest) == answers and set(rest) <= set(ANSWERS)
        answered = "".join(f"\n<tool_response>\n{x}\n</tool_response>" for x in CALLS[called])
        assert f"{called}<|im_end|>\n<|im_start|>user{answered}<|im_end|>\n" in line["text"]


@pytest.mark.parametrize(
    ("ask", "echo"),
    [
        pytest.param(by_object, lambda x: x, id="object", marks=pytest.mark.wide),
        pytest.param(by_stream_helper, lambda x: x, id="stream_helper"),
        pytest.param(by_parse, lambda x: x.model_dump(), id="parse_and_dump", marks=pytest.mark.wide),
    ],
)
def test_a_chat_with_tools_is_one_sequence(ask, echo, tmp_path):
    def agent(row, client):
        messages = row["prompt"]
        with openai.OpenAI(base_url=client.base_url, api_key=client.api_key) as api:
            for _ in range(3):
                reply = ask(api, model=client.model, messages=messages, tools=TOOLS)
                messages += [echo(reply), *(results(reply) or [{"role": "user", "content": "Sure?"}])]
        return "3" in reply.content

    episodes = play(tmp_path, REPLIES, ROW, agent, rollout__group_size=8)
    assert_one_sequence_with_real_calls(episodes, answers=2)
    assert {own[0]["replies"][0] for own in episodes} == set(CALLS)
    assert {x for own in episodes for x in own[0]["replies"][1:-1]} == set(ANSWERS)
    assert all(line["reward"] == ("3" in line["replies"][-1]) for [line] in episodes)


def test_the_async_client_streams_several_choices_and_goes_on_from_one(tmp_path):
    async def agent(row, client):
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as api:
            request = {"model": client.model, "messages": (messages := row["prompt"]), "tools": TOOLS}
            async with api.chat.completions.stream(**request, n=3) as stream:
                choices = (await stream.get_final_completion()).choices
            assert [(x.index, x.finish_reason) for x in choices] == [(n, "tool_calls") for n in range(3)]
            messages += [choices[2].message, *results(choices[2].message)]
            chunks = [x.choices[0] async for x in await api.chat.completions.create(**request, stream=True, stop=" is")]
            words = "".join(x.delta.content or "" for x in chunks)
            assert (words.strip(), chunks[-1].finish_reason) == ("It", "stop")
            messages += [{"role": "assistant", "content": words}, {"role": "user", "content": "Go on."}]
            return len((await api.chat.completions.create(**request)).choices[0].message.content)

    episodes = play(tmp_path, REPLIES, ROW, agent)
    assert_one_sequence_with_real_calls([own[-1:] for own in episodes], answers=2)
    for *branches, main in episodes:
        assert [(x["prompt_ids"], len(x["replies"])) for x in branches] == [(main["prompt_ids"], 1)] * 2
        assert sum(main["loss_mask"]) == 2 + 1 + 2  # the stop string came before a stop token


@pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions
def test_completions_models_and_errors(tmp_path):
    keys = []

    def agent(row, client):
        with openai.OpenAI(base_url=client.base_url, api_key=client.api_key) as api:
            assert [x.id for x in api.models.list()] == [api.models.retrieve(client.model).id] == [client.model]
            chat = {"model": client.model, "messages": row["prompt"]}
            for code, changes in [
                ("unsupported_parameter", {"response_format": {"type": "json_object"}}),
                ("context_length_exceeded", {"messages": [{"role": "user", "content": "x" * 2000}], "stream": True}),
                ("invalid_value", {"n": 0}),
            ]:
                with pytest.raises(openai.BadRequestError) as caught:
                    api.chat.completions.create(**chat | changes)
                assert (caught.value.code, caught.value.param) == (code, next(iter(changes)))
            with pytest.raises(openai.NotFoundError, match="use chat completions"):
                api.responses.create(model=client.model, input="Hello.")
            with pytest.raises(openai.AuthenticationError):  # a wrong key, and then the last episode's
                api.with_options(api_key=keys[-1] if keys else "wrong").models.list()
            keys.append(client.api_key)

            [first] = api.completions.create(model=client.model, prompt="Add up:", logprobs=0).choices
            assert first.text in CALLS and first.logprobs.tokens == [first.text, "<|im_end|>"]
            request = {"model": client.model, "prompt": f"Add up:{first.text}<|im_end|><tool_response>"}
            assert "".join(x.choices[0].text for x in api.completions.create(**request, stream=True)) in ANSWERS
            return first.logprobs.token_logprobs[0]

    episodes = play(tmp_path, REPLIES, ROW, agent, env__concurrency=1)
    assert_answered(episodes)
    for [line] in episodes:
        assert len(line["replies"]) == 2 and line["reward"] == pytest.approx(line["sampler_logprobs"][0], abs=1e-6)


PROGRAM = """
import json, os, sys, openai
api, messages = openai.OpenAI(), json.load(sys.stdin)["prompt"]
tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
while True:
    reply = api.chat.completions.create(model=os.environ["OPENAI_MODEL"], messages=messages, tools=tools)
    messages.append(reply := reply.choices[0].message)
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        total = sum(json.loads(call.function.arguments).values())
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
with open(os.environ["JAXRL_LLM_REWARD"], "w") as file:
    print(total, file=file)
"""


def test_a_program_finds_the_endpoint_in_its_environment(tmp_path):
    command = shlex.join([sys.executable, "-c", PROGRAM])
    episodes = play(tmp_path, REPLIES, ROW, agent__command=command, rollout__group_size=2)
    assert_one_sequence_with_real_calls(episodes, answers=1)
    assert all(line["reward"] == CALLS[line["replies"][0]][-1] for [line] in episodes)
