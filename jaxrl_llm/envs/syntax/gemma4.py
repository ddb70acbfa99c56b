"""Gemma 4's calls: `call:name{key:value}`, like JSON but with bare keys, and with a token for quotes and no escapes."""

import json
import re

from jaxrl_llm.envs.interface import Call
from jaxrl_llm.envs.syntax.calls import JSON_NAMES, JSON_STRING, Calls, Read, each_call, malformed, read_json

OPEN = "<|tool_call>"
MARKS = OPEN, '<|"|>', "<tool_call|>"
_STRING = r'<\|"\|>(?P<string>(?:(?!<\|"\|>).)*)<\|"\|>'
_CALL = re.compile(rf"\s*call:([^\s<{{]+)\s*(\{{(?:{_STRING}|[^<]|<(?!\|\"\|>|\|tool_call>))*?)<tool_call\|>", re.S)
_KEY = r'(?<=[{,])(?P<key>(?!\s*")(?:(?!<\|"\|>)[^][{},:])+)(?=:)'
_PIECE = re.compile(rf"{_STRING}|{_KEY}|{JSON_STRING}?|\w+", re.S)  # a JSON string may lack its end


def gemma4(reply: str) -> Calls:
    return each_call(reply, OPEN, _read)


def _read(text: str) -> Read:
    error = malformed("write call:NAME{KEY:VALUE,...} and its end, with each string in quotes.")
    if not (found := _CALL.match(text)):
        return error, text
    call, rest = read_json(_PIECE.sub(_as_json, found[2]), found[1])
    return call if isinstance(call, Call) and not rest.strip() else error, text[found.end() :]


def _as_json(piece: re.Match[str]) -> str:
    text = piece["string"] if piece["key"] is None else piece["key"].strip()
    return JSON_NAMES.get(piece[0], piece[0]) if text is None else json.dumps(text)
