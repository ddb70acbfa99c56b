import json

import msgpack
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxrl_llm.envs import Call, ToolError
from jaxrl_llm.envs.parsers import PARSERS, spelt_out, users_parser
from jaxrl_llm.envs.syntax.json_calls import BEGIN_CALL, BEGIN_CALLS, SEPARATOR
from jaxrl_llm.envs.syntax.thoughts import GEMMA, HARMONY
from jaxrl_llm.errors import UserError

MARKS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"]
PIECES = [*MARKS, '{"name":', '"f"', ',"arguments":', *'{}[]",;\n\\']
TEXT = st.text(max_size=5) | st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
CALLS = st.lists(st.builds(Call, TEXT, st.dictionaries(TEXT, VALUES, max_size=2), st.just("")), min_size=1, max_size=3)
AWKWARD = ['"\\ud800"', '"\\u0000"', '"a\nb"', '{"\\udfff": 1}', str(2**70), "NaN", "-Infinity", "1e999", "[]["]
F = Call("f", {"a": 1})
ARGUMENT, ANALYSIS = "<arg_key>a</arg_key><arg_value>1</arg_value>", "<|channel|>analysis<|message|>"
CALL_OF_F = {
    "glm45": f"<tool_call>f{ARGUMENT}</tool_call>",
    "olmo3": "<function_calls>f(a=[1, 'x', {\"b\": null}])</function_calls>",
    "gemma4": '<|tool_call>call:f{a:[1,<|"|>x<|"|>,{b:null}]}<tool_call|>',
    "harmony": '<|channel|>commentary to=functions.f<|message|>{"a": [1, "x"]}<|call|>',
}


@pytest.mark.parametrize("style", [name for name, parser in PARSERS.items() if parser.form])
@given(calls=CALLS, thought=st.sampled_from(["", '<think>Or <tool_call>{"name": "g"}</tool_call>?</think>\n']))
def test_calls_are_read_back_whatever_their_strings_hold(style, calls, thought):
    calls = calls if "quoted" in PARSERS[style].form else [call._replace(name="f") for call in calls]
    listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments, _ in calls]
    assert (
        PARSERS[style](thought + spelt_out({"content": "", "tool_calls": listed}, PARSERS[style])["content"]) == calls
    )


@pytest.mark.parametrize("style", [name for name, parser in PARSERS.items() if parser.form])
@given(value=st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=3).map(", ".join), after=TEXT)
@example(value='"\\ud800"', after="")
@example(value="1e999", after="")
def test_any_call_gives_a_call_that_can_be_sent_or_an_error(style, value, after):
    call = PARSERS[style].form % {"name": "f", "quoted": '"f"', "arguments": f'{{"a": [{value}]}}'}
    first, *others = PARSERS[style](call + after.replace("think", ""))
    assert isinstance(first, ToolError) == any(bad in value for bad in ("NaN", "Infinity", "1e999", "]["))
    for found in (first, *others):
        assert isinstance(found, ToolError) or msgpack.packb(json.dumps(found, ensure_ascii=False, allow_nan=False))


@pytest.mark.parametrize(
    ("style", "completion", "expected"),
    [
        ("hermes", "No call.", []),
        ("hermes", 'Let me see.\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>', [F]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', [F]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x\ny"}}</tool_call>', [Call("f", {"a": "x\ny"})]),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', [Call("f", {})]),
        ("hermes", '<think>Maybe <tool_call>{"name": "f"}</tool_call>', []),
        ("hermes", 'Opened by the template: <tool_call>{"name": "f"}</tool_call></think>No.', []),
        ("hermes", '<tool_call>f(1)</tool_call><tool_call>{"name": "f", "arguments": {"a": 1}}', ["invalid", F]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}', ["invalid"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1e999}}', ["must be an object"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}', ["must be an object"]),
        ("hermes", '<tool_call>{"name": 1}', ['"name"']),
        pytest.param("hermes", "<tool_call>" + "[" * 100_000, ["invalid"], id="nested"),
        ("llama3", '{"name": "f", "parameters": {"a": 1}}', [F]),
        ("llama3", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}', [F]),
        ("llama3", '{"name": "f", "parameters": {"a": 1}}; {"name": "f", "parameters": {"a": 1}}', [F, F]),
        ("llama3", '{"answer": 4}', []),
        ("llama3", '{"name": "f", "parameters": {"a": }', ["invalid"]),
        ("llama3", "<|python_tag|>print(1)", ["invalid"]),
        ("glm45", f"<tool_call>f\n{ARGUMENT}\n</tool_call><tool_call>g</tool_call>", [F, Call("g", {})]),
        ("glm45", f"<tool_call>g<arg_key>b</arg_key><arg_value>x{ARGUMENT}</tool_call>", ["their ends"]),
        ("glm45", f"<tool_call>g{ARGUMENT}<tool_call>f{ARGUMENT}</tool_call>", ["their ends", F]),
        ("glm45", f"<tool_call>f{ARGUMENT}", ["their ends"]),
        ("glm45", '<tool_call>{"name": "f"}</tool_call>', ["the name"]),
        ("deepseek_v3", f'{BEGIN_CALL}f{SEPARATOR}{{}}{BEGIN_CALL}function{SEPARATOR}f\n```\n{{"a": 1}}', ["json", F]),
        ("deepseek_v31", f'{BEGIN_CALL}f{SEPARATOR}{{"a": }}{BEGIN_CALL}f{SEPARATOR}{{"a": 1}}', ["invalid", F]),
        ("deepseek_v31", f"{BEGIN_CALLS}f()", ["its own mark"]),
        ("olmo3", "<function_calls>[f(a=1), f(a = 1,)]</function_calls> g(b=2)", [F, F]),
        (
            "olmo3",
            "<function_calls>f(a=(True, null, 'null', {'b': -1}))",
            [Call("f", {"a": [True, None, "null", {"b": -1}]})],
        ),
        ("olmo3", "<function_calls>f(a='''x\ng(b=1)''', b='\\d')", [Call("f", {"a": "x\ng(b=1)", "b": "\\d"})]),
        ("olmo3", "<function_calls>f(1)\nf(a=b)\nf(a=len('x'))\nf(a=2**9)\nf(**{})\nf(a=1)", [*["literal"] * 5, F]),
        ("olmo3", "<function_calls>f(a={1})\nf(a=1e999)", ["must be an object"] * 2),
        ("olmo3", "<function_calls>g(code='x\nf(a=2)\n</function_calls><function_calls>f(a=1)", ["literal", F]),
        ("olmo3", "<function_calls></function_calls>", ["literal"]),
        ("gemma4", '<|tool_call>call:f{ a : 1 }<tool_call|><|tool_call>call:f{"a": 1}<tool_call|>', [F, F]),
        (
            "gemma4",
            '<|tool_call>call:f{<|"|>a<|"|>:[None,<|"|>\\n<|"|>]}<tool_call|>',
            [Call("f", {"a": [None, "\\n"]})],
        ),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x}<tool_call|><|tool_call>call:f{a:1}<tool_call|>', ["KEY", F]),
        ("gemma4", "<|tool_call>call:f{a:x}<tool_call|><|tool_call>call:f{a:1}}<tool_call|>", ["KEY", "KEY"]),
        (
            "gemma4",
            "<|channel>thought\n<|tool_call>call:g{}<tool_call|><channel|><|tool_call>call:f{a:1}<tool_call|>",
            [F],
        ),
        ("gemma4", "<|channel>thought\n</think><|tool_call>call:g{}<tool_call|>", []),
        ("harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>', [F]),
        ("harmony", '<|channel|>analysis to=functions.f<|channel|>commentary code<|message|>{"a": 1}', [F]),
        ("harmony", f'{ANALYSIS}to=functions.g<|end|><|start|>assistant to=functions.f{ANALYSIS}{{"a": 1}}', [F]),
        pytest.param("gemma4", "<|tool_call>call:" + "a" * 200_000, ["KEY"], id="endless name"),
        pytest.param("olmo3", "<function_calls>f(a=[" * 5000 + "-" * 50_000 + "1])", ["literal"] * 5000, id="endless"),
        ("harmony", "<|channel|>final<|message|>Write to=functions.f", []),
        ("harmony", "<|channel|>analysis to=python code<|message|>print(1)", ["invalid"]),
        ("harmony", "<|channel|>commentary to=functions.f", ["invalid"]),
    ],
)
def test_completions_worked_by_hand(style, completion, expected):
    for found, wanted in zip(PARSERS[style](completion), expected, strict=True):
        assert found == wanted if isinstance(wanted, Call) else isinstance(found, ToolError) and wanted in str(found)


@pytest.mark.parametrize("style", CALL_OF_F)
@given(at=st.integers(0, 70), cut=st.integers(0, 3), piece=st.sampled_from(["", *AWKWARD, *"\0'(", "[" * 5000]))
def test_a_damaged_call_is_never_more_than_an_error(style, at, cut, piece):
    whole = CALL_OF_F[style]
    for found in PARSERS[style](whole[:at] + piece + whole[at + cut :]):
        assert isinstance(found, ToolError) or msgpack.packb(json.dumps(found, ensure_ascii=False, allow_nan=False))


@pytest.mark.parametrize(
    ("channel", "reply", "text"),
    [
        (HARMONY, "No header.", "No header."),
        (HARMONY, "<|channel|>anal", ""),
        (HARMONY, f"{ANALYSIS}a<|end|><|start|>assistant<|channel|>fin", "<think>a"),
        (HARMONY, f"{ANALYSIS}a<|return|>", "<think>a"),
        (HARMONY, "a<|end|><|start|>assistant<|channel|>final<|message|>b <|end|> c", "a</think>b <|end|> c"),
        (
            HARMONY,
            f"{ANALYSIS}a<|end|><|start|>assistant<|channel|>commentary<|message|>b<|end|>{ANALYSIS}c<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.f<|message|>{}<|call|>",
            '<think>a\nc</think>b\n<tool_call>{"name": "f", "arguments": {}}</tool_call>',
        ),
        (GEMMA, "a</think>b<channel|>c", "a<\\/think>b</think>c"),
        (GEMMA, "<think>a</think>b", "<think>a</think>b"),
    ],
)
def test_channels_become_tags(channel, reply, text):
    assert channel.with_tags(reply) == text


def test_a_users_parser():
    parse = users_parser(
        lambda completion: [("f", {"a": int(completion[2:])})] if completion.startswith("f ") else None
    )
    assert (parse("f 1"), parse("<think>f 2</think>f 1"), parse("done")) == ([F], [F], [])
    assert str(parse("f x")[0]).startswith("malformed tool call: invalid literal")
    with pytest.raises(UserError, match=r"env\.parser returned 'f'"):
        users_parser(lambda completion: completion)("f")


def xml(*parameters, end="\n</parameter>"):
    return (
        "<tool_call>\n<function=f>" + "".join(f"\n<parameter={k}>\n{v}{end}" for k, v in parameters) + "\n</function>"
    )


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "None", "None"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Digit"}, "1", "1"),
        ({"type": "integer"}, "1", 1),
        ({"type": "integer"}, "one", "one"),
    ],
)
def test_the_schema_says_what_an_arguments_text_is(schema, text, expected):
    parameters = {"properties": {"a": schema}, "$defs": {"Digit": {"type": "string"}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    assert PARSERS["qwen3_xml"](xml(("a", text)), tools) == [Call("f", {"a": expected})]


def test_an_argument_with_no_end_swallows_no_other_argument_or_call():
    [error] = PARSERS["qwen3_xml"](xml(("a", "x\n<parameter=b>\ny")))
    first, second = PARSERS["qwen3_xml"](xml(("a", "x"), end="") + xml(("b", "y")))
    assert isinstance(error, ToolError) and isinstance(first, ToolError) and second == Call("f", {"b": "y"})
