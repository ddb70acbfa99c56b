"""Bad uploads, sent to the server by hand. Each must leave it on its old weights, whole."""

import json
import socket
import urllib.error
import urllib.request

import numpy as np
import pytest

from jaxrl_llm.vllm_plugin import wire
from tests import tiny
from tests.vllm.servers import KEY, REQUESTS

NORM = "model.layers.1.input_layernorm.weight"


class Client:
    def __init__(self, server, key=KEY, run="by-hand"):
        self.server, self.query = server, "upload=none&start=0&stop=4"
        self.headers = {"Authorization": f"Bearer {key}", wire.RUN_HEADER: run, "Content-Type": "application/json"}

    def call(self, route, body=None, method="POST"):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        url = self.server.url + (route if route.startswith("/") else f"{wire.ROUTES}/{route}")
        try:
            with urllib.request.urlopen(
                urllib.request.Request(url, data, self.headers, method=method), timeout=90
            ) as r:
                return r.status, r.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def announce(self, version, tensors):
        listed = [(name, value.shape, "float32") for name, value in tensors.items()]
        status, text = self.call(f"weights/{version}/announce", listed)
        if status == 200:
            self.query = f"upload={json.loads(text)['upload']}&start=0&stop={sum(x.nbytes for x in tensors.values())}"
        return status, text

    def put(self, version, body):
        return self.call(f"weights/{version}?{self.query}", body, "PUT")

    def sample(self):
        body = {"prompt": list(REQUESTS[0].prompt_ids), "temperature": 0, "logprobs": 0, "return_weight_versions": True}
        [choice] = json.loads(self.call("/v1/completions", body | {"ignore_eos": True})[1])["choices"]
        return choice["weight_versions"][0]["version"], choice["logprobs"]["token_logprobs"]


def frames(tensors):
    found, start = {}, 0
    for name, value in tensors.items():
        header, payload = wire.whole_frame(start, value.reshape(-1).view("<u4"))
        found[name], start = header.pack() + payload, start + value.nbytes
    return found


@pytest.fixture
def new(model_folder):
    return {name: -value for name, value in tiny.tensors(model_folder).items()}


@pytest.fixture
def client(server, model_folder):
    client, old = Client(server), tiny.tensors(model_folder)
    assert client.call("claim", {"holder": "a test"})[0] == client.announce(0, old)[0] == 200
    assert client.put(0, b"".join(frames(old).values()))[0] == 200
    assert client.call("weights/0/commit")[0] == 200
    _, before = client.sample()
    yield client
    status, _ = client.call("weights/1/commit")
    label, after = client.sample()
    client.call("release")
    assert status == 400 and label == "by-hand:0"
    np.testing.assert_allclose(after, before, atol=1e-5)


def test_a_missing_an_unknown_and_an_oversized_tensor_are_named(client, new):
    status, text = client.announce(1, {name: value for name, value in new.items() if name != NORM})
    assert status == 422 and f"{NORM} is missing" in text
    status, text = client.announce(1, new | {NORM: np.zeros(33), "lm_head.weight": np.zeros(1)})
    assert status == 422 and f"{NORM} has shape (33,), not (32,); lm_head.weight is unknown" in text


def test_a_tensor_dropped_from_the_stream_is_named(client, new):
    client.announce(1, new)
    status, text = client.put(1, b"".join(data for name, data in frames(new).items() if name != NORM))
    assert status == 400 and f"lacks {NORM}" in text


def test_one_hosts_share_is_not_a_version(client, new):
    client.announce(1, new)
    name = next(iter(new))
    client.query = f"{client.query.rpartition('=')[0]}={new[name].nbytes}"
    assert client.put(1, frames(new)[name])[0] == 200


def test_a_flipped_bit(client, new):
    client.announce(1, new)
    sent = frames(new)
    sent[NORM] = sent[NORM][:-1] + bytes([sent[NORM][-1] ^ 1])
    status, text = client.put(1, b"".join(sent.values()))
    assert status == 400 and f"checksum is wrong, in {NORM}" in text


def test_a_connection_cut_halfway(client, new):
    client.announce(1, new)
    body = b"".join(frames(new).values())
    headers = "".join(f"{name}: {value}\r\n" for name, value in client.headers.items())
    with socket.create_connection(("127.0.0.1", client.server.port), timeout=30) as connection:
        path = f"{wire.ROUTES}/weights/1?{client.query}"
        head = f"PUT {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body[: len(body) // 2])
        assert client.sample()[0] == "by-hand:0"  # generation goes on while weights are staged


def test_an_upload_larger_than_the_model(client, new):
    client.announce(1, new)
    assert client.put(1, b"".join(frames(new).values()) + b"more")[0] == 413
    client.announce(1, new)
    assert client.put(1, wire.Header(False, 0, 2**40, 2**40, 0).pack())[0] == 413


def test_a_wrong_key_or_another_run_changes_nothing_and_there_is_no_other_way_in(client, new):
    body = b"".join(frames(new).values())
    for stranger, status in ((Client(client.server, key="wrong"), 401), (Client(client.server, run="other"), 409)):
        assert stranger.call("claim", {"holder": ""})[0] == stranger.announce(1, new)[0] == status
        assert stranger.put(1, body[:100])[0] == stranger.call("weights/1/commit")[0] == status
    assert stranger.call("/v1/completions", {"prompt": [1]})[0] == 412
    assert {client.call(route, {})[0] for route in ("/pause", "/update_weights", "/collective_rpc")} == {404}
