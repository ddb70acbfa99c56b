"""The hub's own client, against a local mirror that serves files and fails to list them."""

import hashlib
import http.server
import json
import threading

import huggingface_hub.constants
import pytest

from jaxrl_llm import UserError, cli, fit
from tests import offline, tiny

OLD, NEW = "a" * 40, "b" * 40


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        repository, _, rest = self.path.strip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = self.server.refs.get(revision, revision)
        folder = self.server.folders.get((repository, commit))
        if not rest or name in self.server.broken:
            return self.send_error(501)  # which the client doesn't wait to retry
        if not (folder and (folder / name).is_file()):
            return self.send_error(404)
        content = (folder / name).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-HF-Warning", "anonymous; Warning: You are sending unauthenticated requests to the HF Hub.")
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(model_folder, other_model, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folders = {("org/tiny", OLD): model_folder, ("org/tiny", NEW): other_model}
        server.refs, server.broken = {"main": OLD, "v1": OLD}, set()
        address, cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "hub")
        for name, value in (("HF_ENDPOINT", address), ("HF_HUB_CACHE", cache), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")):
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(huggingface_hub.constants, name.replace("HF_ENDPOINT", "ENDPOINT"), value)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def merge(name, output):
    return cli.main(["merge", str(name), "--output", str(output)])


def test_a_revision_is_recorded_and_honoured(mirror, model_folder, other_model, tmp_path):
    def train(name):
        return fit(
            offline.config("sft", name, tmp_path / "run", steps=0, **offline.LORA), train_data=offline.rows("sft")
        )

    run = train("org/tiny")
    assert json.loads((run.workdir / "config.json").read_text())["config"]["model"]["name"] == f"org/tiny@{OLD}"
    mirror.refs["main"] = NEW
    with pytest.raises(UserError, match=f"org/tiny@{OLD}"):
        train("org/tiny")
    assert train("org/tiny@v1").steps_trained == 0
    mirror.folders["org/adapter", NEW] = run.export / "adapter"
    assert cli.main(["export", str(run.workdir), str(tmp_path / "step")]) == 0
    assert merge("org/adapter", tmp_path / "merged") == merge("org/tiny", tmp_path / "newest") == 0
    assert all(tiny.same_weights(tmp_path / name, model_folder) for name in ("step", "merged"))
    assert tiny.same_weights(tmp_path / "newest", other_model)


def test_an_outage_is_no_mistake_and_the_cache_outlasts_it(mirror, model_folder, tmp_path, capsys):
    assert merge("org/misspelt", tmp_path / "a") == merge("org/tiny@v9", tmp_path / "a") == 2
    mirror.broken = {"generation_config.json"}  # optional, and it holds the stop tokens
    assert merge("org/tiny", tmp_path / "a") == 1 and "501" in capsys.readouterr().err
    mirror.broken = set()
    assert merge("org/tiny", tmp_path / "a") == 0
    mirror.broken = {"config.json", "vocab.json", "model.safetensors"}
    assert merge("org/tiny", tmp_path / "b") == 0 and tiny.same_weights(tmp_path / "b", model_folder)


def test_a_first_run_prints_no_warning(mirror, tmp_path):
    environment = tiny.environment() | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    finished = tiny.run(tiny.command("org/tiny", tmp_path / "run", steps=0), env=environment)
    assert (finished.returncode, finished.stderr) == (0, "")
