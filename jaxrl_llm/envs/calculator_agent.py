"""An agent that knows only the `openai` client. It would run as it is against any other server."""

import json
import operator
import re
from typing import Any

import openai

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_EXPRESSION = {"type": "string", "description": "Such as 2 * 3."}
_PARAMETERS = {"type": "object", "properties": {"expression": _EXPRESSION}, "required": ["expression"]}
TOOLS: Any = [
    {"type": "function", "function": {"name": "calculator", "description": "Do arithmetic.", "parameters": _PARAMETERS}}
]
_CALL = {"name": "calculator", "arguments": '{"expression": "12 * 34"}'}
EXAMPLE = [  # a small model needs one
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "tool_calls": [{"type": "function", "id": "example00", "function": _CALL}]},
    {"role": "tool", "tool_call_id": "example00", "content": "408"},
    {"role": "assistant", "content": "It is 408."},
]


def calculator(expression: object) -> str:
    if not (found := re.fullmatch(r" *(\d{1,30}) *([-+*]) *(\d{1,30}) *", str(expression))):
        return "Error: give two whole numbers with +, - or * between them."
    return str(_OPERATORS[found[2]](int(found[1]), int(found[3])))


async def agent(row: dict[str, Any], client: Any) -> None:
    """It returns no reward, so the run's grader reads its last reply."""
    messages: list[Any] = [*EXAMPLE, row["prompt"][-1]]
    async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as api:
        for _ in range(2):
            response: Any = await api.chat.completions.create(model=client.model, messages=messages, tools=TOOLS)
            messages.append(reply := response.choices[0].message)
            if not reply.tool_calls:
                return
            for call in reply.tool_calls:
                result = calculator(json.loads(call.function.arguments).get("expression"))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
