"""Finds a model's files, in a folder, at a URL or on the Hugging Face hub, as ID or ID@REVISION."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub.errors
import huggingface_hub.utils

from jaxrl_llm import storage
from jaxrl_llm.errors import StorageError, UserError, brief

# By name, since a web server doesn't list its files, and a mirror of the hub may not.
PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_CONFIGS = ["config.json", "adapter_config.json"]
_KNOWN_FILES = [
    *(*_CONFIGS, "generation_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
    *PROCESSORS,  # vLLM opens a multimodal model by these
]
_LOCK_SECONDS = 4 * 3600  # another process of this machine is copying the same model
_DOWNLOADS = 8  # at once
# The hub warns everyone who has no token, though a public model needs none.
logging.getLogger("huggingface_hub.utils._http").addFilter(lambda x: "unauthenticated requests" not in str(x.msg))


def locate(name: str) -> Path:
    """Returns a local folder with all the model's files, except perhaps its weights."""
    if _is_remote(name):
        return _mirror(name, _KNOWN_FILES)
    if _is_folder(name):
        return storage.locate(name)
    repository, _, revision = name.partition("@")
    with _asking_the_hub(name), huggingface_hub.utils.disable_progress_bars():
        config = next(filter(None, (_download(repository, revision or None, file) for file in _CONFIGS)), None)
        if not config:
            raise UserError(f"{name!r} is not a folder, and the Hugging Face hub has no model of that name for you.")
        try:
            _download_all(repository, config.parent, _KNOWN_FILES)
        except huggingface_hub.errors.LocalEntryNotFoundError:
            # Without the hub, the cache has to do. Weights come last, so with those it has every other file.
            if not (huggingface_hub.is_offline_mode() or any(config.parent.glob("*.safetensors"))):
                raise
        return config.parent


def weight_files(name: str, folder: Path, files: list[str]) -> list[Path]:
    if _is_remote(name):
        _mirror(name, files, folder)
    elif not _is_folder(name):
        with _asking_the_hub(name):
            _download_all(name.partition("@")[0], folder, files)
    for file in files:
        if not (folder / file).is_file():
            raise UserError(f"{name} has no {file}. Only safetensors weights are read.")
    return [folder / file for file in files]


def commit(name: str, folder: Path) -> str | None:
    """The hub's commit that `locate` gave `folder` for, or None if the model isn't from the hub."""
    return folder.name if _is_on_hub(name) else None


def at_revision(name: str, revision: str | None) -> str:
    return f"{name.partition('@')[0]}@{revision}" if revision and _is_on_hub(name) else name


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"can't read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content


@contextlib.contextmanager
def blaming(prefix: str) -> Iterator[None]:
    """Says which key or argument named the model."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix}: {error}") from error.__cause__


def _is_folder(name: str) -> bool:
    is_a_path = name.startswith((".", "/", "~")) or name.partition("@")[0].count("/") > 1
    return is_a_path or Path(name).exists()


def _is_on_hub(name: str) -> bool:
    return not (storage.is_url(name) or _is_folder(name))


def _is_remote(name: str) -> bool:
    return storage.is_url(name) and storage.is_url(storage.locate(name))


def _mirror(url: str, names: list[str], folder: Path | None = None) -> Path:
    """Copies those of the files that exist into the cache, once for each machine and each version of a file."""
    source = storage.locate(url)
    if any(Path(name).name != name for name in names if name not in _KNOWN_FILES):
        raise UserError(f"{url} names weight files outside itself.")
    try:
        versions = {name: version for name in names if (version := storage.version_of(source / name))}
        folder = folder or storage.cache_folder("models") / hashlib.sha256(repr(versions).encode()).hexdigest()[:24]
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock", timeout=_LOCK_SECONDS):
            for name, version in versions.items():
                file = folder / name
                stamp, partial = (file.with_name(f".{file.name}.{end}") for end in ("version", "partial"))
                if not (file.exists() and stamp.exists() and stamp.read_text() == version):
                    storage.download(source / name, partial)
                    partial.replace(file)
                    stamp.write_text(version)
    except Exception as error:
        raise StorageError(f"Can't copy {url} to {storage.cache_folder('models')}: {brief(error)}") from error
    return folder


def _download_all(repository: str, snapshot: Path, files: list[str]) -> None:
    """Downloads those that the repository has, at the commit that the snapshot is named after."""
    unknown = [x for x in files if not huggingface_hub.try_to_load_from_cache(repository, x, revision=snapshot.name)]
    threads = ThreadPoolExecutor(_DOWNLOADS)
    try:
        list(threads.map(functools.partial(_download, repository, snapshot.name), unknown))
    finally:
        threads.shutdown(cancel_futures=True)  # Ctrl-C shouldn't start the rest


def _download(repository: str, revision: str | None, file: str) -> Path | None:
    """None if there is no such file. A mirror says so with a bare 404, which the client takes for an outage."""
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except huggingface_hub.errors.EntryNotFoundError as error:
        is_cached_adapter = file == _CONFIGS[0] and huggingface_hub.try_to_load_from_cache(
            repository, _CONFIGS[1], revision=revision
        )
        if _status(error) == 404 or is_cached_adapter:
            return None
        raise


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return response.status_code if response else None


@contextlib.contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
    """An outage is not the user's mistake, so a launcher may try again."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = brief(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        message = f"{name!r} is not a folder, and can't be downloaded from the Hugging Face hub: {cause}"
        is_mistake = isinstance(error, huggingface_hub.errors.HFValidationError) or huggingface_hub.is_offline_mode()
        raise (UserError if is_mistake or _status(error) in (400, 401, 403, 404) else StorageError)(message) from error
