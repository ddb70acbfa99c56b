"""An agent for the tiny model, which continues, branches and summarises."""

import zlib

from tests.endpoint.scripted import ask, chat, said

SETTINGS = {"agent__function": "tests.endpoint.tiny_agent:agent", "rollout__max_new_tokens": 5, "reward__functions": ""}


def agent(row, client):
    messages = [said(f"go {client.seed % 100}")]
    messages += [chat(client, *messages), said("on")]
    kept, _ = (x["message"] for x in ask(client, messages=messages, n=2, stop="a")["choices"])
    words = chat(client, *messages, kept, said("sum"))["content"]
    if len(words) % 2:
        words += chat(client, said(f"was {words}"), max_tokens=3)["content"]
    return zlib.crc32(words.encode()) / 2**32
