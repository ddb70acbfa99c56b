"""Has vLLM stream a sequence's experts, which with `--enable-return-routed-experts` it gives only in a whole reply."""

import json
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from jaxrl_llm.array_text import array_as_text
from jaxrl_llm.vllm_plugin import wire

_TOKENS_PER_EVENT = 2048


def report_in(serving: Any) -> None:
    """`serving` is the class that answers /v1/completions. The experts get events of their own, before the end."""
    stream = serving.completion_stream_generator

    async def stream_with_experts(
        self: Any, request: Any, inputs: Any, results: AsyncIterator[Any], *others: Any, **options: Any
    ) -> AsyncIterator[str]:
        found: list[dict[str, Any]] = []

        async def noted() -> AsyncIterator[Any]:
            async for number, result in results:
                for output in (x for x in result.outputs if x.routed_experts is not None):
                    parts = np.array_split(output.routed_experts, len(output.routed_experts) // _TOKENS_PER_EVENT + 1)
                    found.extend({"index": output.index, wire.EXPERTS: array_as_text(part)} for part in parts)
                yield number, result

        async for event in stream(self, request, inputs, noted(), *others, **options):
            while found:
                yield f"data: {json.dumps({'choices': [found.pop(0)]})}\n\n"
            yield event

    def chosen(self: Any, request: Any, *others: Any, **options: Any) -> AsyncIterator[str]:
        is_asked = wire.EXPERTS in (request.vllm_xargs or {})
        return (stream_with_experts if is_asked else stream)(self, request, *others, **options)

    serving.completion_stream_generator = chosen
