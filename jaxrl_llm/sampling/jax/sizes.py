"""Chooses the sizes of the sampler's batches and cache. There are few, since each is a program to compile."""

from typing import NamedTuple

from jaxrl_llm.data.packing import power_of_two
from jaxrl_llm.models.model import ModelSpec
from jaxrl_llm.parallel.mesh import data_shards, shards
from jaxrl_llm.sampling.jax.pages import pages_for
from jaxrl_llm.sampling.jax.scheduler import Shape
from jaxrl_llm.sampling.sampler import SamplingParams


class _Device(NamedTuple):
    """What suits a kind of device. A segment's rows are its queries times the heads that share a key head."""

    min_slots: int  # a smaller batch is no quicker
    max_slots: int  # a larger batch is hardly quicker for each token
    prefill: int  # the tokens of a prefill batch
    steps: int  # the tokens that are drawn before the host looks at a batch again
    prefill_rows: int
    shared_rows: int  # in a segment that reads a prompt for its group
    turn_rows: int  # in a segment of an episode, which may hold a prompt's tokens or a single token


_CPU, _ACCELERATOR = _Device(4, 64, 128, 16, 48, 48, 12), _Device(16, 512, 2048, 32, 64, 32, 32)
_TPU_TABLE = 2**17  # entries of the page table, which the TPU's kernel keeps in half of its 1 MiB of scalar memory
_TOKENS_FOR_A_STATE = 256  # what a recurrent state counts as in `cache_tokens`, so that one setting bounds both caches
_GROUP = 8  # the most queries that read a prompt together


class Sizes(NamedTuple):
    """For each data shard."""

    pages: int
    columns: int  # the pages of one sequence, at most
    prefill: Shape | None
    decode: tuple[Shape, ...]  # the largest first
    states: int  # slots, if the model has recurrent layers


def choose_sizes(
    spec: ModelSpec, cache_tokens: int, sampling: SamplingParams, requests: int, expected: int, prompt: int
) -> Sizes:
    """Sizes for so many `requests` at once.

    `prompt` is the length of the longest prompt so far, and `expected` is the length that an episode may grow to.
    """
    samples, new, requests = sampling.samples, sampling.max_new_tokens, -(-requests // data_shards(spec.mesh))
    requests, room = _rounded(max(requests, 1)), power_of_two(prompt, 256)  # chat prompts, around 128, share one size
    if sampling.is_turn:
        room = expected - new if expected >= max(prompt, 1) + new else room
    needed, columns = requests * (pages_for(room) + samples * (pages_for(new) + 1)), pages_for(room + new)
    pages = max(min(pages_for(cache_tokens), needed), pages_for(min(_rounded(max(prompt, 64)), room) + new))
    wanted = requests * samples * (3 if sampling.is_turn else 2)  # a slot for each, and some for snapshots
    states = min(wanted, max(4, cache_tokens // _TOKENS_FOR_A_STATE)) if spec.arch.delta else 0
    return Sizes(pages, columns, *_shapes(spec, sampling, requests * samples, columns), states)


def _shapes(
    spec: ModelSpec, sampling: SamplingParams, sequences: int, columns: int
) -> tuple[Shape | None, tuple[Shape, ...]]:
    """The shape for prefill, and those for decoding.

    A program's shape changes its rounding, and turns arrive whenever their tools have ended. So all the tokens of
    episodes go through one program, in which a token's result depends only on its own sequence.
    """
    device = _CPU if spec.mesh.devices.flat[0].platform == "cpu" else _ACCELERATOR
    group = spec.arch.num_heads // (shards(spec.mesh, "heads") if spec.arch.latent else spec.arch.num_kv_heads)
    steps = min(device.steps, sampling.max_new_tokens)
    is_tpu = spec.attention == "splash"
    most = device.max_slots  # and as many segments
    if is_tpu:
        most = min(most, max(1, _TPU_TABLE // power_of_two(columns, 1)))
    if sampling.is_turn:
        slots = min(power_of_two(2 * sequences, 4 * device.min_slots), most)
        return None, (Shape(slots, slots, max(1, device.turn_rows // group), 0, steps),)
    sizes = [min(max(_rounded(sequences), device.min_slots), most)]
    while sizes[-1] >= 4 * device.min_slots:
        sizes.append(power_of_two(sizes[-1] // 4, 1))
    shared = min(_GROUP, max(2, device.shared_rows // group)) if sampling.samples > 1 and not is_tpu else 0
    width = max(1, device.prefill_rows // group)
    prefill = Shape(min(device.prefill, most * width), min(2 * device.prefill // width, most), width)
    return prefill, tuple(Shape(size, size, 1, shared, steps) for size in sizes)


def _rounded(count: int) -> int:
    """Rounds up to a power of two, or to three quarters of one."""
    size = power_of_two(count, 1)
    return size * 3 // 4 if size >= 32 and count <= size * 3 // 4 else size
