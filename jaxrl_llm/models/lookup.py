"""Takes rows of a table, with a gradient that on a GPU is both cheap and the same in every run.

JAX's own gradient is a scatter in which indices repeat. A GPU adds those with atomics, in any order, unless XLA first
sorts every single number by its place. Here only the indices are sorted, and matmuls sum the rows that share one.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_llm.models.ops import contract
from jaxrl_llm.parallel.mesh import platform

Table = Float[Array, "entry size"]
Rows = Float[Array, "row size"]
Indices = Int[Array, " row"]
_TILE = 256


def take_rows(table: Table, indices: Indices, dtype: jnp.dtype) -> Rows:
    return (_take if platform() == "gpu" else _plain)(table, indices, dtype)


def _plain(table: Table, indices: Indices, dtype: jnp.dtype) -> Rows:
    return table[indices].astype(dtype)


def _backward(dtype: jnp.dtype, saved: tuple[Table, Indices], d_rows: Rows) -> tuple[Table, None]:
    table, indices = saved
    padded = jnp.pad(indices, (0, -len(indices) % _TILE), constant_values=len(table))
    keys, order = jax.lax.sort_key_val(padded, jnp.arange(len(padded)))
    totals = _totals(keys.reshape(-1, _TILE), d_rows.at[order.reshape(-1, _TILE)].get(mode="fill", fill_value=0))
    is_last = keys != jnp.append(keys[1:], -1)
    places = jnp.where(is_last & (keys < len(table)), keys, len(table) + jnp.arange(len(keys)))
    # XLA makes this add straight to the gradient's sum, and the zeros never exist.
    return jnp.zeros_like(table).at[places].add(totals.astype(table.dtype), mode="drop", unique_indices=True), None


def _totals(keys: Int[Array, "tile row"], rows: Float[Array, "tile row size"]) -> Rows:
    """For sorted keys, gives the last row of each key the float32 sum of all the rows with that key."""
    within = contract("tij,tjs->tis", (keys[:, :, None] == keys[:, None]).astype(rows.dtype), rows, jnp.float32)
    continues = jnp.tril(keys[:, :1] == keys[:, -1], -1)  # a tile's first key, from the end of an earlier tile
    earlier = contract("tu,us->ts", continues.astype(jnp.float32), within[:, -1])
    return (within + jnp.where((keys == keys[:, :1])[..., None], earlier[:, None], 0)).reshape(keys.size, -1)


_take = jax.custom_vjp(_plain, nondiff_argnums=(2,))
_take.defvjp(lambda table, indices, dtype: (_plain(table, indices, dtype), (table, indices)), _backward)
