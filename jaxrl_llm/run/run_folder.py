"""The files of a run, other than checkpoints and the export."""

import concurrent.futures
import contextlib
import importlib.metadata
import json
import platform
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import orjson

from jaxrl_llm import storage
from jaxrl_llm.errors import StorageError, UserError, brief
from jaxrl_llm.parallel import hosts
from jaxrl_llm.run.checkpoints.migration import kept_defaults
from jaxrl_llm.run.checkpoints.names import read_metrics, saved_steps
from jaxrl_llm.run.lease import Lease
from jaxrl_llm.run_format import EVAL_ROLLOUTS, FORMAT_VERSION, ROLLOUTS, check_format, finite_or_null, step_file

_UPLOAD_SECONDS, _UPLOAD_SHARE = 10, 0.01  # the least time between uploads, and their largest share of a run's time
_WRITE_SECONDS = 3600  # that the loop waits for a step's rollouts
_BY_TOKEN = ("prompt_ids", "completion_ids", "loss_mask", "sampler_logprobs")
_PACKAGES = ("jaxrl-llm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "transformers", "numpy")


class RunFolder:
    """Every host calls each method, unless it says otherwise. Only the leader writes."""

    def __init__(self, workdir: str, lease_seconds: float = 60) -> None:
        self.path = storage.locate_output(workdir)
        self.checkpoints, self.export, self.critic = (self.path / name for name in ("checkpoints", "export", "critic"))
        self._config, self._metrics = self.path / "config.json", self.path / "metrics.jsonl"
        self._rollouts = self.path / ROLLOUTS, self.path / EVAL_ROLLOUTS
        self.lease, self._lease_seconds = Lease(self.path, lease_seconds), lease_seconds
        self._uploaded, self._unsent, self._next_upload = "", "", 0.0  # of metrics.jsonl, in a bucket
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "jaxrl_llm-writer")
        self._written: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._written.set_result(None)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._check_shared(hosts.on_leader(self.lease.acquire))
            self._previous = hosts.on_leader(self._read_config)
            yield
        finally:
            with contextlib.suppress(StorageError):  # only after another error, which matters more
                self._upload_metrics()
            self._writer.shutdown(wait=False, cancel_futures=True)
            self.lease.release()

    def begin(self, config: Mapping[str, Any], step: int, resumed: bool, is_redone: bool) -> str:
        """On the leader alone. Writes config.json, and removes what was logged after `step`, which will be redone.

        With `is_redone`, the line of `step` itself goes too. Returns the run's id, which a resume keeps.
        """
        run_id = self._previous.get("run_id") if resumed or self._previous.get("config") == config else None
        record = {
            "format_version": FORMAT_VERSION,
            "run_id": run_id or uuid.uuid4().hex[:12],
            "config": config,
            "kept_defaults": kept_defaults(self._previous) if resumed else {},
            "versions": versions(),
        }
        storage.replace(self._config, json.dumps(record, indent=2) + "\n")
        kept = _lines(line for line in self.metrics() if resumed and line["step"] <= step - is_redone)
        storage.replace(self._metrics, kept)
        self._uploaded = kept if storage.is_url(self.path) else ""
        for path in (path for folder in self._rollouts for path in storage.children(folder)):
            number = re.fullmatch(r"step-(\d+)\.jsonl(\.[0-9a-f]{8}\.partial|\.partial)?", path.name)
            if number and (int(number[1]) > step or not resumed):
                path.unlink()
        return str(record["run_id"])

    def metrics(self) -> list[dict[str, Any]]:
        """On the leader alone."""
        self._upload_metrics()
        return read_metrics(self._metrics)

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        """On the leader alone. A bucket can't append, so lines are collected, and the whole file is uploaded."""
        if not storage.is_url(self.path):
            storage.append(self._metrics, _lines([line]))
            return
        self._unsent += _lines([line])
        if time.monotonic() > self._next_upload:
            self._upload_metrics()

    def write_rollouts(self, step: int, records: Iterable[Mapping[str, Any]], folder: str = ROLLOUTS) -> None:
        """Reads and writes `records` in the background. It waits for the step before, so that none pile up."""

        def write() -> None:
            self.lease.check()
            with storage.storing(self.path / folder):
                storage.make_folder(self.path / folder)
            storage.replace(self.path / folder / step_file(step), map(_rollout_line, records))

        def begin() -> None:
            if folder == ROLLOUTS:
                self.wait()
            self.in_background(write)

        hosts.on_leader(begin)

    def in_background(self, work: Callable[[], None]) -> None:
        """On the leader alone. It runs after all earlier work, and is skipped if any of that failed."""

        def after(earlier: concurrent.futures.Future[None]) -> None:
            earlier.result()
            work()

        self._written = self._writer.submit(after, self._written)

    def check(self) -> None:
        """Raises if a write in the background has failed. It does so on every call, so that no checkpoint follows."""
        if self._written.done():
            self._written.result()

    def wait(self) -> None:
        if concurrent.futures.wait([self._written], _WRITE_SECONDS).not_done:
            self._written = concurrent.futures.Future()
            self._written.set_exception(StorageError(f"A write to {self.path} did not end in {_WRITE_SECONDS:g} s."))
        self.check()

    def flush(self) -> None:
        """Call it before a checkpoint, since a resume can't rewrite the rollouts and metrics of earlier steps."""
        self.wait()
        self._upload_metrics()

    def _upload_metrics(self) -> None:
        self.lease.check()
        if self._unsent:
            start = time.monotonic()
            storage.replace(self._metrics, self._uploaded + self._unsent)
            self._uploaded, self._unsent = self._uploaded + self._unsent, ""
            self._next_upload = start + max(_UPLOAD_SECONDS, (time.monotonic() - start) / _UPLOAD_SHARE)

    def _check_shared(self, lease_id: str) -> None:
        """Each host writes its own shards of a checkpoint. On disks of their own, none would hold a whole one."""
        deadline = time.monotonic() + self._lease_seconds  # NFS remembers that a file was missing
        while not hosts.is_leader() and self.lease.holder() != lease_id:
            if time.monotonic() > deadline:
                raise UserError(f"workdir: {self.path} is not shared by the hosts. Use a network folder, or gs://.")
            time.sleep(0.5)

    def _read_config(self) -> dict[str, Any]:
        """Refuses a folder whose files a run would overwrite, unless a run wrote them."""
        steps = [step for step in saved_steps(self.checkpoints)[-1:] if (self.checkpoints / f"{step}/run").exists()]
        try:
            record = json.loads(self._config.read_bytes())
        except FileNotFoundError:
            if steps:  # which hold the config too
                return {}
            record = None
        except OSError as error:
            raise StorageError(f"Can't read {self._config}: {brief(error)}.") from error
        except ValueError as error:
            way_on = (
                f"Delete it: the run resumes from step {steps[0]}, whose checkpoint holds the config too."
                if steps
                else "There is no checkpoint to resume from, so choose another workdir."
            )
            raise UserError(f"workdir: {self._config} is cut short or overwritten ({error}). {way_on}") from error
        if isinstance(record, dict) and "format_version" in record:
            check_format(record, self._config)
            return record
        report = self.path / "report.html"
        for path in (self._config, self._metrics, *self._rollouts, self.checkpoints, self.export, report):
            if path.is_file() or storage.children(path):
                raise UserError(f"workdir: {self.path} holds {path.name}, but no run's config.json. Choose another.")
        return {}


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}


def _lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(finite_or_null(record), default=str) + "\n" for record in records)


def _rollout_line(record: Mapping[str, Any]) -> bytes:
    """orjson writes numbers many times as fast, and NaN as null. It refuses lone surrogates and huge integers."""
    rest = _lines([{name: value for name, value in record.items() if name not in _BY_TOKEN}]).removesuffix("}\n")
    by_token = orjson.dumps({name: record[name] for name in _BY_TOKEN}, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"%s, %s\n" % (rest.encode(), by_token.removeprefix(b"{"))


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
