"""From a config to its mesh, and to the critic's if that has devices of its own."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh
from ml_collections import FrozenConfigDict

from jaxrl_llm.config.validation import has_critic
from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel import cluster
from jaxrl_llm.parallel.mesh import make_mesh


def make_meshes(config: FrozenConfigDict, by_host: Sequence[Sequence[Any]] = ()) -> tuple[Mesh, Mesh | None]:
    """The critic gets the last devices of each host, so that every host runs the same loop.

    `by_host` lists each host's devices, and by default they are the real ones.
    """
    axes, count = config.mesh.to_dict(), config.critic.devices * (has_critic(config) or ":" in config.method)
    if not count:
        return make_mesh(**axes, devices=[*itertools.chain(*by_host)]), None
    if not by_host:
        cluster.join()
        by_host = [jax.local_devices(host) for host in range(jax.process_count())]
    each, rest = divmod(count, len(by_host))
    if rest or each >= (fewest := min(map(len, by_host))):
        raise UserError(
            f"critic.devices={count} has to divide among {len(by_host)} host(s), and leave the policy some of the "
            f"{min(map(len, by_host))} device(s) of each."
        )
    try:
        mesh = make_mesh(**axes, devices=[device for own in by_host for device in own[:-each]])
    except UserError as error:
        raise UserError(f"critic.devices={count} leaves {fewest - each} on each host for the policy. {error}") from None
    shared = {axis: mesh.shape[axis] for axis in ("tensor", "context", "expert")}
    if count % (size := math.prod(shared.values())):
        raise UserError(f"critic.devices={count} is no multiple of mesh.tensor x mesh.context x mesh.expert, {size}.")
    return mesh, make_mesh(**shared, devices=[device for own in by_host for device in own[-each:]])
