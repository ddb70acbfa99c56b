"""From `critic.name` to the weights that PPO's critic starts from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl_llm.models.hf.pretrained import open_pretrained
from jaxrl_llm.models.model import ModelSpec, make_spec
from jaxrl_llm.run.checkpoints.checkpointer import find_checkpoint
from jaxrl_llm.run.checkpoints.fingerprint import CRITIC_WEIGHTS
from jaxrl_llm.run.checkpoints.names import names_a_checkpoint
from jaxrl_llm.run.model_source import ModelSource, from_checkpoint, located, lora_of, with_head

_KEY = "critic.name"


class Critic(NamedTuple):
    origin: ModelSource
    spec: ModelSpec  # the origin's, with a value head added if it has none


def critic_origin(
    values: Mapping[str, Any], mesh: Mesh, dtype: jnp.dtype, pad_id: int | None, directory: str = ""
) -> ModelSource:
    """`values` are a run's keys, whose paths start from `directory`. A checkpoint gives its critic, or its policy."""
    name, adapter = (values[_KEY], "") if values[_KEY] else (values["model.name"], values["model.adapter"])
    name, adapter = (located(directory, x) if directory else x for x in (name, adapter))
    if not (values[_KEY] and names_a_checkpoint(name)):
        source = open_pretrained(name, _KEY, adapter)
        return ModelSource(source, make_spec(source.arch, mesh, dtype, lora=lora_of(values, source)))
    checkpoint = find_checkpoint(name, _KEY)
    run = checkpoint.fingerprint
    if CRITIC_WEIGHTS not in run.fingerprints:
        return from_checkpoint(checkpoint, _KEY, mesh, dtype)
    earlier = critic_origin(run.config, mesh, dtype, pad_id, run.directory)
    return ModelSource(earlier.source, with_head(earlier.spec, pad_id), checkpoint, "critic")
