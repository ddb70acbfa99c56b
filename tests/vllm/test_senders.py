"""Two hosts' samplers, with no training. Both run this file, and the first sees through its proxy what each sends."""

import contextlib
import logging
import os
import sys
from unittest import mock

import numpy as np
import pytest

from jaxrl_llm import UserError, load_model, make_mesh
from jaxrl_llm.parallel import hosts
from jaxrl_llm.sampling.sampler import wait_for
from jaxrl_llm.sampling.vllm.server import Server
from tests import tiny
from tests.hosts.processes import finish
from tests.vllm.proxy import Proxy
from tests.vllm.servers import REQUESTS, SAMPLING, connect, submit, trainer_logprobs, wait_until


def test_each_host_sends_its_share_unless_it_cant_reach_the_server(server, model_folder):
    leader, _ = finish([sys.executable, "-m", "tests.vllm.test_senders", model_folder, server.url], devices=1)
    assert leader.count("is left out") == leader.count("is left out until it works: from host 1, ") == 1
    for reason in ("it refused the API key", "a loopback address leads there only", "that address leads to another"):
        assert f"which is slower. From host 1: {reason}" in leader


def on_each_host(folder, proxy):
    model, _ = load_model(folder, make_mesh(), dtype="float32")
    url, size = hosts.on_leader(lambda: proxy.url), sum(x.nbytes for x in tiny.tensors(folder).values())

    def sync(version):
        """Of weights that differ in one norm. Returns each upload's start, stop and base, and all their bytes."""
        weights = model.with_params({"norm.weight": model.params["norm.weight"] * (1 + version)})
        hosts.on_leader(proxy.uploads.clear)
        sampler.update_weights(weights, version)
        [[(ids, theirs, *_), _]] = wait_for(submit(sampler, REQUESTS[:1], SAMPLING))
        np.testing.assert_allclose(theirs, trainer_logprobs(weights, REQUESTS[0].prompt_ids, ids), atol=1e-3)
        uploads = hosts.on_leader(lambda: [(x.share.start, x.share.stop, x.base, x.size) for x in proxy.uploads])
        return {tuple(upload[:3]) for upload in uploads}, sum(upload[3] for upload in uploads)

    def cut_host_1s_delta(body):
        if proxy.uploads[-1].share.start and proxy.uploads[-1].base:
            raise Proxy.Cut
        return body

    with connect(model, url) as sampler:
        shares, sent = sync(0)
        middle = min(shares)[1]
        assert shares == {(0, middle, None), (middle, size, None)} and 0.4 < middle / size < 0.6
        assert hosts.on_leader(sampler.take_metrics)["sync/bytes"] == sent
        for base in range(3):
            deltas, sent = sync(base + 1)
            assert deltas == {(0, middle, base), (middle, size, base)} and sent < 0.02 * size
        assert set(sampler._pool.senders._snapshots) <= {2, 3}
        proxy.on_upload = cut_host_1s_delta
        assert shares < sync(4)[0]

    for fault in (
        mock.patch.dict(os.environ, VLLM_API_KEY="another"),
        mock.patch("socket.gethostname", return_value="another-machine"),
        mock.patch.object(Server, "identify", return_value="another server"),
    ):
        with contextlib.nullcontext() if hosts.is_leader() else fault, connect(model, url) as sampler:
            assert sync(0)[0] == {(0, size, None)}

    with connect(model, url) as sampler:
        sync(0)
        hosts.gather(None)
        if not hosts.is_leader():
            hosts.announce_failure(UserError("its own"))
        with pytest.raises(UserError, match="On host 1: its own"):  # though no host's loop looks for it
            wait_until(lambda: not sampler.settle())


if __name__ == "__main__":
    logging.basicConfig()
    with Proxy(sys.argv[2]) as own_proxy:
        on_each_host(sys.argv[1], own_proxy)
