"""Text that is fit to store or show: without secrets, and without characters that a terminal would obey."""

import logging
import os
import re
import traceback
from collections.abc import Mapping
from typing import Any

MASK = "***"
KEY_VARIABLES = ("VLLM_API_KEY", "HF_TOKEN", "WANDB_API_KEY", "JUDGE_API_KEY", "TEACHER_API_KEY")
_SHORTEST_KEY = 12  # a shorter one is a placeholder, such as EMPTY
# No list of parameters' names is complete, so all of a query goes. It ends where a list's next URL begins.
_QUERY = r"""(?:(?![,|](?:[^\s,|=&:]+=)?\w+://)[^\s"<>])*[^\s"<>'.,:;|)\\]"""
_WORD = r"""[^\s\0'"-][^\s'"]*"""  # that is not the next flag
_SECRET_NAME = (
    r"(?!(?:bos|eos|pad|stop)_token)[\w-]{0,40}"
    r"(?:(?:api|access|secret|private|(?<![a-z]))key|token|secret|passw(?:or)?d|authorization|credentials?|cookie)"
)
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r'(https?://)[^\s/?"]+(?=@)',  # a token may stand alone, as the user
        r'(://)[^\s/:@\[]*:(?!//|\d+[/,|?])[^\s@"]{0,500}(?=@)',
        rf'(https?://(?:(?!://)[^\s"<>?])*\?){_QUERY}',
        rf'(/[^\s"<>?/]*\?)(?=[\w-]+=){_QUERY}',  # in a bucket, or a path that a server quotes; not a wildcard
        rf"""(--hf[-_]token[= ][ \0'"]*+){_WORD}""",
        rf"""(--api[-_]key[= ][ \0'"]*+){_WORD}(?:(?: [ \0]*|['"] +['"]){_WORD})*""",  # vLLM takes several
        rf'("{_SECRET_NAME}"\s*:\s*")(?:[^"\\]|\\.)+',
        rf"('{_SECRET_NAME}': ')(?:[^'\\]|\\.)+",  # as Python prints a dict
    )
]
# Text that a model reads is never masked, since exports and resumes read it back from the record.
_PROSE = {"data.system_prompt", "data.template", "data.chat_template", "data.chat_template_kwargs"}
_PROSE |= {"judge.criteria", "teacher.hint"}
# Control characters but tabs and line feeds, those that reorder a line, and those that can't be encoded.
_OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    """Masks the credentials and query of each URL, and keys that are given as flags or in JSON."""
    for secret in _SECRETS:
        text = secret.sub(rf"\1{MASK}", text)
    return text


def redact_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The record of a config, nested or by dotted keys. Configs that differ only in their secrets have equal ones."""

    def recorded(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return redact_config(value, f"{key}.")
        if not isinstance(value, str) or key in _PROSE:
            return value
        # There a comma ends even a query, unless more of its parameters follow.
        return ",".join(map(redact, re.split(",(?![^?]*&)", value))) if key == "reward.functions" else redact(value)

    return {name: recorded(prefix + name, value) for name, value in config.items()}


def redact_message(text: str) -> str:
    for name in KEY_VARIABLES:  # a server may quote the key that it refuses
        if len(key := os.environ.get(name, "")) >= _SHORTEST_KEY:
            text = text.replace(key, MASK)
    return redact(text)


def holds_secret(name: str, value: str) -> bool:
    """Whether the name or the form of the value suggests a secret."""
    is_named = re.fullmatch(_SECRET_NAME, re.sub(r"\W", "_", name), re.IGNORECASE)
    return bool(is_named or re.match(r"(Bearer|Basic) \S{12,}$", value) or redact_message(value) != value)


def for_terminal(text: str) -> str:
    return _OBEYED.sub(lambda found: ascii(found[0])[1:-1], redact_message(text))


def guard_log() -> None:
    """Passes the package's log records through `for_terminal`. A logger's filters would miss those of its children."""
    make = logging.getLogRecordFactory()

    def make_safe(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if (record.name or "").partition(".")[0] == __package__:
            lines = [record.getMessage(), *(traceback.format_exception(*record.exc_info) if record.exc_info else ())]
            record.msg, record.args, record.exc_info = for_terminal("\n".join(x.rstrip() for x in lines)), (), None
        return record

    logging.setLogRecordFactory(make_safe)
