"""`jax.profiler` traces of chosen steps."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxrl_llm import storage


@contextlib.contextmanager
def trace_step(folder: Path, step: int) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the step that it measures
    with (
        storage.staged(folder / f"step-{step:06d}") as local,
        jax.profiler.trace(local, profiler_options=options),
        jax.profiler.StepTraceAnnotation("step", step_num=step),
    ):
        yield
