"""The progress display: a live bar with sample completions on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import logging
import statistics
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.logging import RichHandler
from rich.progress_bar import ProgressBar
from rich.text import Text

from jaxrl_llm.report.conversation import spread
from jaxrl_llm.rollouts.episodes import Episode
from jaxrl_llm.safe_text import for_terminal

_SHOWN = {"reward/mean": "reward", "loss": "loss", "kl": "kl", "entropy": "entropy", "rollout/length": "length"}
_SHOWN |= {"env/turns": "turns", "accuracy": "accuracy", "margin": "margin"}
_EVALUATED = ("eval/reward", "eval/loss", "eval/accuracy")
_STEPS_BETWEEN_PLAIN_SAMPLES = 10


class ProgressDisplay:
    def __init__(self, first_step: int, samples: int, console: Console | None = None, quiet: bool = False) -> None:
        self._first_step, self._sample_count = first_step, samples
        self.steps = 0  # the last, once that is known
        is_terminal = None if sys.stdout.isatty() else False  # a notebook's kernel sets FORCE_COLOR
        self._console = console or Console(force_jupyter=False, force_terminal=is_terminal, quiet=quiet)
        is_live = self._console.is_terminal and not quiet
        self._live = Live(console=self._console, auto_refresh=False) if is_live else None
        self._stack = contextlib.ExitStack()
        self._samples: list[str] = []
        self._seconds: deque[float] = deque(maxlen=10)

    def __enter__(self) -> Self:
        if self._live:
            self._stack.enter_context(self._live)
            # A handler that writes past the live display would garble it.
            log, handler = logging.getLogger("jaxrl_llm"), RichHandler(console=self._console, show_path=False)
            self._stack.callback(setattr, log, "propagate", log.propagate)
            self._stack.callback(log.removeHandler, handler)
            log.addHandler(handler)
            log.propagate = False
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def note(self, text: str) -> None:
        self._console.print(Text(for_terminal(text)), soft_wrap=True)

    def remember(self, episodes: Sequence[Episode]) -> None:
        """Picks the samples to show: from the best completion to the worst."""
        ranked = sorted(episodes, key=lambda episode: (episode.reward is None, -(episode.reward or 0)))
        self._samples = [_describe(episode) for episode in spread(ranked, self._sample_count)]

    def show(self, line: Mapping[str, Any]) -> None:
        step = line["step"]
        if step > self._first_step:
            self._seconds.append(line["time/step"])
            left = datetime.timedelta(seconds=round(statistics.median(self._seconds) * max(self.steps - step, 0)))
            figures = "  ".join(
                f"{label} {line[name]:.3f}" for name, label in _SHOWN.items() if line.get(name) is not None
            )
            status = f"step {step}/{self.steps}  {figures}  {line['time/step']:.1f}s  ETA {left}"
            if self._live:
                samples = (Text(sample, "dim", no_wrap=True, overflow="ellipsis") for sample in self._samples)
                self._live.update(
                    Group(ProgressBar(self.steps, step, width=60), Text(), Text(status), *samples), refresh=True
                )
            else:
                with_samples = step == self._first_step + 1 or step % _STEPS_BETWEEN_PLAIN_SAMPLES == 0
                self.note("\n".join([status, *(self._samples if with_samples else [])]))
        if results := [f"{name} {line[name]:.3f}" for name in _EVALUATED if line.get(name) is not None]:
            self.note("  ".join([f"step {step}/{self.steps}", *results]))


def _describe(episode: Episode) -> str:
    prompt = episode.row.prompt if isinstance(episode.row.prompt, str) else episode.row.prompt[-1].get("content", "")
    reward = "none" if episode.reward is None else f"{episode.reward:.2f}"
    # repr() shows control characters, where the terminal would obey them.
    return f"  [{reward}] {prompt[-48:]!r} -> {episode.text[:160]!r}"
