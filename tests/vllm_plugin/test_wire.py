import asyncio
import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm.vllm_plugin import wire
from jaxrl_llm.vllm_plugin.mirror import Mirror, Refusal

SHAPES = {"a.weight": (30, 20), "a.bias": (30,)}
OLD = np.arange(630, dtype=np.uint16)
NEW = np.where(OLD % 300 == 7, 0, OLD)


def delta(old, new):
    return wire.delta_frame(wire.whole_frame(0, old), wire.whole_frame(0, new), old.itemsize)


def test_a_patch_worked_by_hand():
    old = np.zeros(600, np.uint16)
    new = old.copy()
    new[[0, 2, 258, 559]] = 1, 2, 3, 0x8000  # the last is -0.0, which equals 0.0 as a number
    values = bytes([1, 0, 2, 0, 3, 0, 0, 0x80])
    assert bytes(delta(old, new).payload) == bytes([4, 0, 0, 0, 0, 0, 0, 0]) + values + bytes([0, 1, 255, 0, 255, 45])


@given(st.sampled_from([np.uint16, np.uint32]), st.integers(1, 3000), st.floats(0, 1), st.integers(0, 99))
def test_a_delta_is_lossless_and_never_larger(dtype, size, share, seed):
    random = np.random.default_rng(seed)
    old, other = random.integers(0, 2**16, (2, size)).astype(dtype)
    new = np.where(random.random(size) < share**4, other, old)
    header, payload = delta(old, new)
    assert header.payload_size == len(payload) <= new.nbytes and header.checksum == wire.checksum(new)
    if header.is_patch:
        wire.apply_patch(old, payload)
    assert (old.tobytes() if header.is_patch else bytes(payload)) == new.tobytes()


@given(st.integers(0, 6), st.binary(max_size=24))
def test_any_patch_applies_within_its_bucket_or_raises_value_error(count, rest):
    values = np.zeros(300, np.uint16)
    with contextlib.suppress(ValueError):
        wire.apply_patch(values[100:200], count.to_bytes(8, "little") + rest)
    assert not values[:100].any() and not values[200:].any()


@given(st.lists(st.integers(0, 29_999), min_size=2, max_size=2, unique=True), st.integers(0, 15))
def test_the_checksum_notices_a_flipped_bit_and_two_values_or_rows_swapped(places, bit):
    values = np.arange(30_000, dtype=np.uint16)
    flipped, swapped = values.copy(), values.copy()
    flipped[places[0]] ^= 1 << bit
    swapped[places] = values[places[::-1]]
    rows = np.concatenate([values[4084:8168], values[:4084], values[8168:]])
    assert len({wire.checksum(x) for x in (values, flipped, swapped, rows)}) == 4


def encode(*frames):
    return b"".join(header.pack() + payload for header, payload in frames)


async def chunks(body, size=97):
    for start in range(0, len(body), size):
        await asyncio.sleep(0)  # so that shares take turns
        yield body[start : start + size]


def announce(mirror, label, bias="bfloat16"):
    return mirror.announce(label, [wire.Tensor("a.weight", (30, 20), "bfloat16"), wire.Tensor("a.bias", (30,), bias)])


def upload(mirror, label, body, base=None, chunk=97):
    async def whole():
        await mirror.receive(await announce(mirror, label), label, base, range(OLD.nbytes), chunks(body, chunk))

    asyncio.run(whole())


def share(mirror, name, first, last, values=NEW):
    body = encode(wire.whole_frame(2 * first, values[first:last]))
    return mirror.receive(name, "new", None, range(2 * first, 2 * last), chunks(body))


def held(mirror, words=630):
    return np.fromfile(mirror.location["path"], np.uint16, words)


@pytest.fixture
def mirror():
    mirror = Mirror(SHAPES, "bfloat16")
    upload(mirror, "old", encode(wire.whole_frame(0, OLD[:100]), wire.whole_frame(200, OLD[100:])))
    return mirror


@pytest.mark.parametrize("chunk", [1, 29, 10**6])
def test_a_delta_arrives_in_chunks_of_any_size(mirror, chunk):
    upload(mirror, "new", encode(delta(OLD, NEW)), "old", chunk)
    assert mirror.label == "new" and np.array_equal(held(mirror), NEW)


def test_every_flipped_bit_and_every_cut_is_refused_or_harmless(mirror):
    body = encode(delta(OLD, NEW))
    damaged = [body[:n] + bytes([body[n] ^ bit]) + body[n + 1 :] for n in range(len(body)) for bit in (1, 64)]
    accepted = 0
    for bad in (*damaged, *(body[:n] for n in range(len(body)))):
        upload(mirror, "old", encode(wire.whole_frame(0, OLD)))
        with contextlib.suppress(Refusal):
            upload(mirror, "new", bad, "old")
            accepted += 1
        assert mirror.label is None or np.array_equal(held(mirror), NEW)
    assert accepted == 1  # a true that is still true


def test_a_delta_from_other_weights_is_refused(mirror):
    with pytest.raises(Refusal, match="the server holds old"):
        upload(mirror, "new", encode(delta(OLD, NEW)), "older")
    with pytest.raises(Refusal, match=r"checksum is wrong, in a\.weight to a\.bias"):
        upload(mirror, "new", encode(delta(OLD + 1, NEW + 1)), "old")


def test_a_dropped_bias_is_named(mirror):
    with pytest.raises(Refusal, match=r"a\.bias is missing"):
        asyncio.run(mirror.announce("new", [wire.Tensor("a.weight", (30, 20), "bfloat16")]))
    with pytest.raises(Refusal, match=r"stopped short, in a\.bias"):
        upload(mirror, "new", encode(wire.whole_frame(0, NEW[:600])))


def test_a_tensor_may_stay_float32_whole_and_in_a_delta(mirror):
    bias = np.linspace(1, 2, 30, dtype=np.float32)
    nudged = np.where(bias == 1, np.nextafter(bias, 2), bias)
    old, new = (np.concatenate([OLD[:600], x.view(np.uint16)]) for x in (bias, nudged))

    async def send(label, base, frame):
        name = await announce(mirror, label, bias="float32")
        await mirror.receive(name, label, base, range(1320), chunks(encode(frame)))

    with pytest.raises(Refusal, match="the server holds None"):  # its bytes meant something else
        asyncio.run(send("new", "old", delta(old, new)))
    asyncio.run(send("wide", None, wire.whole_frame(0, old)))
    asyncio.run(send("new", "wide", patch := delta(old, new)))
    assert patch.header.is_patch and np.array_equal(held(mirror, 660)[600:].view(np.float32), nudged)
    assert mirror.contents()["tensors"][1] == ("a.bias", (30,), "float32", 1200)
    with pytest.raises(Refusal, match=r"a\.bias has type float16, not bfloat16"):
        asyncio.run(announce(mirror, "next", bias="float16"))


def test_shares_arrive_at_once_and_only_all_of_them_are_a_version(mirror):
    async def send():
        name = await announce(mirror, "new")
        patch = wire.delta_frame(wire.whole_frame(0, OLD[:200]), wire.whole_frame(0, NEW[:200]), 2)
        patched = mirror.receive(name, "new", "old", range(400), chunks(encode(patch), 5))
        await asyncio.gather(share(mirror, name, 400, 630), patched)
        assert patch.header.is_patch and mirror.label is None
        await share(mirror, name, 200, 400)

    asyncio.run(send())
    assert mirror.label == "new" and np.array_equal(held(mirror), NEW)


@pytest.mark.parametrize(
    ("first", "last", "reason"),
    [(0, 315, "overlap"), (314, 629, "overlap"), (400, 400, "not a share"), (316, 631, "past byte 1260")],
)
def test_shares_that_add_up_to_the_size_but_not_to_the_model_are_refused(mirror, first, last, reason):
    async def send():
        name = await announce(mirror, "new")
        await share(mirror, name, 0, 315)
        await share(mirror, name, first, last)

    with pytest.raises(Refusal, match=reason):
        asyncio.run(send())
    assert mirror.label is None


def test_a_share_of_an_abandoned_upload_neither_holds_up_the_next_nor_writes_into_it(mirror):
    async def send():
        begun, body = asyncio.Event(), encode(wire.whole_frame(0, OLD))

        async def stalling():
            yield body[:100]
            begun.set()
            await asyncio.Event().wait()

        abandoned = await announce(mirror, "new")
        stalled = asyncio.create_task(mirror.receive(abandoned, "new", None, range(OLD.nbytes), stalling()))
        await begun.wait()
        name = await asyncio.wait_for(announce(mirror, "new"), 10)
        with pytest.raises(Refusal, match="stopped short"):
            await stalled
        await share(mirror, name, 0, 630)
        with pytest.raises(Refusal, match="last announced"):
            await share(mirror, abandoned, 0, 630, OLD)

    asyncio.run(send())
    assert mirror.label == "new" and np.array_equal(held(mirror), NEW)
