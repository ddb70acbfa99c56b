"""Two agents of the OpenAI Agents SDK, which are one policy. The first hands the question to the one with a tool."""

import openai
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

from jaxrl_llm import Client

set_tracing_disabled(True)  # it would upload the episodes


@function_tool
def multiply(a: int, b: int) -> str:
    """Multiply two numbers."""
    return f"{a} * {b} = {a * b}"


async def agent(row: dict, client: Client) -> bool:
    async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as api:
        model = OpenAIChatCompletionsModel(client.model, api)
        clerk = Agent("clerk", instructions="Work it out, and end with the number.", tools=[multiply], model=model)
        desk = Agent("desk", instructions="Hand arithmetic to the clerk.", handoffs=[clerk], model=model)
        result = await Runner.run(desk, row["prompt"])
    return result.final_output.rstrip(". ").split()[-1:] == [str(row["answer"])]
