"""An agent that is another program."""

import asyncio
import contextlib
import json
import os
import shlex
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import EpisodeError, UserError
from jaxrl_llm.rollouts.user_agent import Client

_TAIL_BYTES, _REWARD_BYTES = 2000, 1 << 16


class Command:
    """It is split into words as a shell would, and no shell runs it. The row is never a part of it."""

    def __init__(self, command: str) -> None:
        self._words = shlex.split(command)
        if not (self._words and shutil.which(self._words[0])):
            raise UserError(
                f"agent.command: there is no program {(self._words or [''])[0]!r} (looked from {Path.cwd()})."
            )

    async def __call__(self, row: dict[str, Any], client: Client) -> Any:
        with tempfile.TemporaryDirectory(prefix="jaxrl_llm-agent-", ignore_cleanup_errors=True) as folder:
            given, output, reward = (Path(folder, name) for name in ("row.json", "output", "reward"))
            given.write_text(json.dumps(row, default=str) + "\n", encoding="ascii")
            variables = {
                **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), client.base_url),  # litellm reads the second
                "OPENAI_API_KEY": client.api_key,
                "OPENAI_MODEL": client.model,
                "JAXRL_LLM_SEED": str(client.seed),
                "JAXRL_LLM_REWARD": str(reward),  # not its output, where the model's own text could pass for one
            }
            if status := await self._run(given, output, variables):
                with output.open("rb") as file:
                    file.seek(max(0, output.stat().st_size - _TAIL_BYTES))
                    tail = file.read().decode(errors="replace").strip()
                raise EpisodeError(f"agent.command exited with status {status}{f', after: {tail}' * bool(tail)}")
            return _read_reward(reward) if reward.exists() else None

    async def _run(self, given: Path, output: Path, variables: dict[str, str]) -> int:
        with given.open("rb") as stdin, output.open("wb") as stdout:
            options: dict[str, Any] = {"stdin": stdin, "stdout": stdout, "stderr": stdout, "start_new_session": True}
            process = await asyncio.create_subprocess_exec(*self._words, env=os.environ | variables, **options)
        try:
            return await process.wait()
        finally:  # with whatever it has started
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _read_reward(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(_REWARD_BYTES)
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(value := json.loads(content), int | float | None) or "reward" in dict.keys(value):
            return value
    raise EpisodeError(
        f"agent.command wrote {content[:100]!r} to $JAXRL_LLM_REWARD. Write a number, or a JSON object with a reward"
    )
