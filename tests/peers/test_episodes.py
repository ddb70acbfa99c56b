"""Episodes against transformers and torch, and under real models' chat templates, which TRL ships."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import trl

from jaxrl_llm import fit
from jaxrl_llm.errors import UserError
from tests import episodes, tiny
from tests.envs.scripted import Scripted, tokenizer
from tests.peers import reference

# Each with the token that ends its turns.
TEXT_TEMPLATES = {
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_instruct_2507": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "mistral": "</s>",
    "phi3_5": "<|end|>",
    "olmo3_instruct": "<|im_end|>",
}


def table_for(name, **given):
    template = (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()
    end = TEXT_TEMPLATES.get(name, "<|im_end|>")
    others = sorted(set(re.findall(r"<\|\w+\|>|<start_of_turn>", template)) - {end})
    return Scripted(tokens=tokenizer(template, (end, *others)), **given)


def add(a: int, b: int) -> int:
    return a + b


def test_the_update_equals_torchs(tmp_path):
    folder = reference.write_model(tmp_path / "model", "qwen3")
    changes = {"mesh__fsdp": 2, "mesh__tensor": 2, "batch__micro_tokens": 96, "rollout__temperature": 0.7}
    result = fit(episodes.config(folder, tmp_path / "run", **reference.ONE_SGD_STEP | changes))
    episodes.assert_several_turns(tiny.rollouts(result.workdir))
    reference.assert_grpo_step(folder, result, temperature=0.7, logprob_tolerance=1e-4)


@pytest.mark.wide
def test_the_real_smollm2s_logprobs_and_ids(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = tiny.config(name, tmp_path, "guess_number", steps=1, batch__size=2, batch__micro_tokens=512)
    tiny.change(config, reward__functions="", rollout__max_new_tokens=160, data__max_prompt_tokens=128)
    tiny.change(config, env__max_turns=4, env__turn_tokens=12)
    model, saved = reference.load(name), tiny.rollouts(fit(config).workdir)
    assert any(0 in episode["loss_mask"] for episode in saved)
    for episode in saved:
        with torch.no_grad():
            expected = reference.logprobs_and_entropy(model, episode)[0].numpy() * episode["loss_mask"]
        np.testing.assert_allclose(episode["sampler_logprobs"], expected, atol=1e-3)


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_a_game_of_text_has_the_ids_that_the_template_gives_the_whole_chat(name):
    table = table_for(name, env="guess_number")
    space = " " * (name == "mistral")  # which the model writes
    episode = table.run(*(space + reply for reply in ("Hmm", "3", "7")), number=7)
    chat = episode.row.prompt + [x | {"content": x["content"].strip()} for x in episode.messages[:-1]]
    expected = table.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert table.text(table.requests[-1].prompt_ids) == expected
    assert table.requests[-1].prompt_ids == table.ids(expected)


XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n"
XML_CALL += "</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        *(
            (name, '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>')
            for name in ("qwen2_5", "qwen3", "qwen3_instruct_2507")
        ),
        *((name, '{"name": "add", "parameters": {"a": 1, "b": 2}}') for name in ("llama3_1", "llama3_2")),
        ("qwen3_coder", XML_CALL),
        ("qwen3_5_nothink", XML_CALL),
        *((name, f"Add.\n</think>\n\n{XML_CALL}") for name in ("qwen3_5_think", "qwen3_6")),
    ],
)
def test_a_call_is_read_and_answered_as_the_template_has_it(name, reply):
    table = table_for(name, tools=[add])
    table.envs.max_prompt_tokens = 2000
    episode = table.run(reply, "It is 3.")
    called, result, _ = episode.messages
    assert result["content"] == "3"
    chat = [
        *episode.row.prompt,
        called | {"content": ""} | ({"reasoning_content": "Add."} if "</think>" in reply else {}),
        result,
    ]
    expected = table.tokenizer.apply_chat_template(
        chat, episode.row.columns["tools"], add_generation_prompt=True, tokenize=False
    )
    assert table.text(table.requests[-1].prompt_ids) == expected


def test_a_style_of_calls_that_no_parser_reads_is_refused():
    with pytest.raises(UserError, match=r"writes a tool call as .*tool_call_start.*Set env\.parser"):
        table_for("lfm2_2_5", tools=[add]).run("a")


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_coder"])
def test_arguments_of_every_type_come_back_from_the_templates_own_text(name):
    arguments = {"digits": "007", "word": "True", "code": "  if a:\n    b('</parameter>')\n", "empty": ""}
    schemas = {key: {"type": "string"} for key in arguments} | {
        "word": {"anyOf": [{"type": "string"}, {"type": "null"}]}
    }
    arguments |= {"count": 7, "share": -0.5, "flag": False, "none": None, "list": [1, "é"], "object": {"a": [True]}}
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": schemas}}}]
    calls = [{"type": "function", "function": {"name": "f", "arguments": x}} for x in (arguments, {})]
    table, asked = table_for(name), {"role": "user", "content": "Go."}
    text = table.tokenizer.apply_chat_template(
        [asked, {"role": "assistant", "content": "So", "tool_calls": calls}], tokenize=False
    )
    found = table.envs.dialogue.encode.template.parser(text.rpartition("<|im_start|>assistant\n")[2], tools)
    assert [(call.name, call.args) for call in found] == [("f", arguments), ("f", {})]
