"""Calls with each argument's text between tags."""

import re

from jaxrl_llm.envs.syntax.calls import Calls, Read, as_call, each_call, malformed

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
# A value may hold a tag, unless that is where it could end the value, or would follow an end that was left out.
_VALUE = r"(?:(?!\n<parameter=|\n</function>).)*?"
_PARAMETER = re.compile(rf"\s*<parameter=([^<>\n]+)>\n?({_VALUE})\n?</parameter>(?=\s*(<parameter=|</function>))", re.S)
_NAME, _KEY = re.compile(r"\s*([\w.:/-]+)"), r"<arg_key>([^<]+)</arg_key>\s*<arg_value>"
_ARGUMENT = re.compile(rf"\s*{_KEY}((?:(?!{_KEY}).)*?)</arg_value>(?=\s*(<arg_key>|</tool_call>))", re.S)


def qwen3_xml(reply: str) -> Calls:
    """<function=NAME> inside <tool_call>, with each argument's text in <parameter=NAME>. Qwen3.5 and Qwen3-Coder."""
    how = "write <function=NAME>, each <parameter=NAME>, and their ends."
    return each_call(reply, "<tool_call>", lambda text: _read(text, _FUNCTION, _PARAMETER, "</function>", how))


def glm45(reply: str) -> Calls:
    """The name follows <tool_call>. GLM-4.5 puts each tag on a line of its own, and GLM-4.7 doesn't."""
    how = "write the name, then each <arg_key> and <arg_value>, and their ends."
    return each_call(reply, "<tool_call>", lambda text: _read(text, _NAME, _ARGUMENT, "</tool_call>", how))


def _read(text: str, head: re.Pattern[str], argument: re.Pattern[str], end: str, how: str) -> Read:
    if not (name := head.match(text)):
        return malformed(how), text
    arguments, at = {}, name.end()
    while found := argument.match(text, at):
        arguments[found[1]], at = found[2], found.end()
    is_whole = text[at:].lstrip().startswith(end)
    return as_call({"name": name[1], "arguments": arguments}) if is_whole else malformed(how), text[at:]
