"""Multiplies each row by the matrix of its group, for groups of any size.

A TPU has `ragged_dot` for this. Elsewhere XLA expands that into every row times every matrix. So there each group's
rows are padded to whole blocks, and one batched matmul takes each block with a copy of its group's matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_llm.models.ops import contract
from jaxrl_llm.parallel.mesh import platform

Stack = Float[Array, "group out in"]
_LARGEST_BLOCK = 1024  # by then copying a matrix costs little beside multiplying by it


class Groups(NamedTuple):
    """Rows in slots, sorted by group. An index that is out of range stands for nothing."""

    rows: Int[Array, " slot"]
    slots: Int[Array, " row"]
    owners: Int[Array, " block"]
    sizes: Int[Array, " group"]

    @classmethod
    def of(cls, groups: Int[Array, " row"], count: int) -> "Groups":
        """A row whose group is not in `range(count)` gets no slot."""
        block, blocks = (1, len(groups)) if platform() == "tpu" else block_shape(len(groups), count)
        groups = jnp.where((groups >= 0) & (groups < count), groups, count)
        order, sizes = jnp.argsort(groups), (groups[:, None] == jnp.arange(count)).sum(0, jnp.int32)
        padding = -sizes % block
        shifts, slot = padding.cumsum() - padding, jnp.arange(blocks * block)
        owners = (slot[::block, None] >= (sizes + padding).cumsum()).sum(1)
        rank = slot - shifts[owners].repeat(block)
        rows = jnp.where(rank < sizes.cumsum()[owners].repeat(block), order[rank], len(groups))
        return cls(rows, jnp.where(groups < count, jnp.argsort(order) + shifts[groups], len(slot)), owners, sizes)

    def sort(self, x: Float[Array, "row size"]) -> Float[Array, "slot size"]:
        return _permute(x, self.rows, self.slots)

    def unsort(self, x: Float[Array, "slot size"]) -> Float[Array, "row size"]:
        return _permute(x, self.slots, self.rows)

    def multiply(self, x: Float[Array, "slot in"], stack: Stack) -> Float[Array, "slot out"]:
        if platform() != "tpu":
            return _by_blocks(x.reshape(len(self.owners), -1, x.shape[-1]), stack, self.owners).reshape(len(x), -1)
        # The kernel may leave the rows past the last group unwritten, forward and backward.
        is_used, precision = (self.owners < len(stack))[:, None], "highest" if x.dtype == jnp.float32 else None
        product = jax.lax.ragged_dot(jnp.where(is_used, x, 0), stack.swapaxes(1, 2), self.sizes, precision)
        return jnp.where(is_used, product, 0)


def block_shape(rows: int, count: int) -> tuple[int, int]:
    """A block's size, at most an average group's, and enough blocks for any groups: up to twice as many slots."""
    block = min(1 << (max(rows // count, 1).bit_length() - 1), _LARGEST_BLOCK)
    return block, -(-(rows + count * (block - 1)) // block)


@jax.custom_vjp
def _by_blocks(x: Float[Array, "block slot in"], stack: Stack, owners: Array) -> Float[Array, "block slot out"]:
    return contract("bsi,boi->bso", x, stack[owners])


def _by_blocks_backward(saved: tuple[Array, Array, Array], d_y: Array) -> tuple[Array, Array, None]:
    """Keeps no copies of the matrices, and sums their gradients with a matmul, where JAX would scatter."""
    x, stack, owners = saved
    is_owner = jax.nn.one_hot(owners, len(stack), dtype=x.dtype)
    d_stack = contract("bg,boi->goi", is_owner, contract("bso,bsi->boi", d_y, x))
    return contract("bso,boi->bsi", d_y, stack[owners]), d_stack, None


_by_blocks.defvjp(lambda *inputs: (_by_blocks(*inputs), inputs), _by_blocks_backward)


@jax.custom_vjp
def _permute(x: Array, order: Int[Array, " after"], inverse: Int[Array, " before"]) -> Array:
    """Its gradient is a gather too, where JAX would make a slow scatter."""
    return x.at[order].get(mode="fill", fill_value=0)


_permute.defvjp(
    lambda x, order, inverse: (_permute(x, order, inverse), (inverse, order)),
    lambda saved, d: (_permute(d, *saved), None, None),
)
