"""How large the sampler's batches and its cache are. Few sizes, since each is a program to compile."""

from typing import NamedTuple

from jaxrl_llm.data.packing import power_of_two
from jaxrl_llm.models.model import ModelSpec
from jaxrl_llm.parallel.mesh import data_shards
from jaxrl_llm.sampling.jax.pages import pages_for
from jaxrl_llm.sampling.jax.scheduler import Shape
from jaxrl_llm.sampling.sampler import SamplingParams


class _Device(NamedTuple):
    fewest: int  # slots: a smaller batch is no quicker
    most: int  # a larger one is hardly quicker for each token
    prefill: int
    steps: int  # between the host's looks at a batch
    lines: int  # queries times the heads that share a key head, in a segment of a prompt
    shared_lines: int  # in one that reads a prompt for its group
    turn_lines: int  # and in one that may hold either a prompt's tokens or a single token


_CPU, _ACCELERATOR = _Device(4, 64, 128, 16, 48, 48, 12), _Device(16, 512, 2048, 32, 64, 32, 32)
_GROUP = 8  # queries that read a prompt together


class Sizes(NamedTuple):
    """For each data shard."""

    pages: int
    columns: int  # the pages of one sequence, at most
    prefill: Shape | None
    decode: tuple[Shape, ...]  # the largest first


def choose_sizes(spec: ModelSpec, cache_tokens: int, sampling: SamplingParams, requests: int, longest: int) -> Sizes:
    """For so many `requests` at once, of at most `longest` tokens.

    A program's shape changes its rounding. Turns come whenever their tools have ended, so all their tokens go through
    one program, in which a token's result depends on nothing but its own sequence.
    """
    platform, group = spec.mesh.devices.flat[0].platform, spec.arch.num_heads // spec.arch.num_kv_heads
    device, samples, new = _CPU if platform == "cpu" else _ACCELERATOR, sampling.samples, sampling.max_new_tokens
    steps, longest = min(device.steps, new), _rounded(max(longest, new + 1, 64))
    requests = _rounded(max(1, -(-requests // data_shards(spec.mesh))))
    needed = requests * (pages_for(longest - new) + samples * (pages_for(new) + 3))
    pages = max(min(pages_for(cache_tokens), needed), pages_for(longest))
    if sampling.is_turn:
        slots = min(power_of_two(2 * requests * samples, 4 * device.fewest), device.most)
        return Sizes(
            pages, pages_for(longest), None, (Shape(slots, slots, _width(device.turn_lines, group), 0, steps),)
        )
    sizes = [min(max(_rounded(requests * samples), device.fewest), device.most)]
    while sizes[-1] >= 4 * device.fewest:
        sizes.append(power_of_two(sizes[-1] // 4, 1))
    shared = min(_GROUP, max(2, device.shared_lines // group)) if samples > 1 and spec.attention != "splash" else 0
    width = _width(device.lines, group)
    prefill = Shape(device.prefill, 2 * device.prefill // width, width)
    return Sizes(pages, pages_for(longest), prefill, tuple(Shape(size, size, 1, shared, steps) for size in sizes))


def _width(lines: int, group: int) -> int:
    return max(1, lines // group)


def _rounded(count: int) -> int:
    """Up to a power of two, or three quarters of one."""
    size = power_of_two(count, 1)
    return size * 3 // 4 if size >= 32 and count <= size * 3 // 4 else size
