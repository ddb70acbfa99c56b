"""From a source's name to its records: a file, a glob, a folder, a URL, a hub dataset or a built-in task."""

import errno
import glob
import json
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm import storage
from jaxrl_llm.data.sources.files import DISK_FULL, FileReader
from jaxrl_llm.data.sources.records import ListedRecords, Records
from jaxrl_llm.data.tasks import TASKS, reasoning_gym_task
from jaxrl_llm.errors import ServerError, StorageError, UserError, brief, did_you_mean, is_outage, needs_extra

_DATA_FILE = re.compile(r"[^._].*\.(jsonl?|ndjson|parquet|arrow|csv|tsv)(\.gz)?", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(:([^:/[]|\[[^]]*\])*){0,2}")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json")
_SPLITS = "train", "test", "validation", "valid", "val", "dev", "eval"


def split_sources(text: str) -> list[str]:
    """Splits at commas, except those in an existing file's name or in a URL's query."""
    if not storage.is_url(text) and _exists(Path(text).expanduser()):
        return [text]
    entries: list[str] = []
    for piece in text.split(","):
        in_query = entries and re.match(r"([\w.-]+=)?https?://.*\?", entries[-1])
        if in_query and not re.match(r"\s*([\w.-]+=)?\w+://", piece):
            entries[-1] += f",{piece}"
        elif piece.strip():
            entries.append(piece.strip())
    return entries


def open_source(name: str, key: str, held_out: bool, reader: FileReader, taken: Collection[str]) -> list[Records]:
    """`held_out` chooses the split, where there are several and `name` doesn't end in :SPLIT.

    A glob or a folder leaves out the files whose digests are in `taken`, and so their links and copies too.
    """
    if name in TASKS:
        return [ListedRecords(name, TASKS[name]()[held_out])]
    if name.startswith("reasoning_gym:"):
        return [ListedRecords(name, reasoning_gym_task(name.partition(":")[2], held_out))]
    try:
        if name.startswith(("http://", "https://")):
            return [reader.read(name)]
        if _exists(path := storage.locate(name)) and not path.is_dir():
            return [reader.read(path)]
        if paths := _find_files(name, held_out):
            files = [reader.read(path) for path in paths]
            _warn_left_out(name, [file.name for file in files if file.digest in taken], "the other set has too")
            if not (files := [file for file in files if file.digest not in taken]):
                raise UserError(f"{key}: the other set has every file of {name}. To split them, use data.held_out.")
            return files
        if not _HUB_ID.fullmatch(name) or _DATA_FILE.fullmatch(name):
            raise FileNotFoundError("there is no such file")
        return [ListedRecords(name, _from_the_hub(name, held_out))]
    except (UserError, StorageError):
        raise
    except Exception as error:  # each cloud's client has its own kinds
        problem = f"{key}: can't read {name!r} ({brief(error)})."
        if getattr(error, "errno", None) in DISK_FULL:
            raise StorageError(f"{problem} Its copies need room in TMPDIR, and a URL's in XDG_CACHE_HOME.") from error
        if is_outage(error):
            raise ServerError(f"{problem} Run the same command again once the server works.") from error
        if getattr(error, "status", None) in (401, 403):
            raise UserError(f"{problem} If its signature has expired, give the URL with a new one.") from error
        raise UserError(
            f"{problem} Give a file, a glob, a folder, a URL, a hub dataset's id, or a built-in task: "
            f"{', '.join(TASKS)}.{did_you_mean(name, TASKS)}"
        ) from error


def _find_files(name: str, held_out: bool) -> list[Path]:
    """The files of a folder or a glob, which may end in :SPLIT. Training never gets one that is named as a test set."""
    stem, _, split = name.rpartition(":")
    if not stem or not re.fullmatch(r"[\w.-]+", split) or _exists(storage.locate(name)):
        stem, split = name, ""
    if _exists(path := storage.locate(stem)) and path.is_dir():
        return _in_folder(path, split, held_out)
    if not (magic := re.search(r"[*?[]", stem)):
        return []
    root = stem[: magic.start()].rpartition("/")[0]
    pattern, depth = stem[len(root) + bool(root) :], len(storage.locate(root).parts)
    found = (
        storage.locate(root).glob(pattern) if storage.is_url(path) else map(Path, glob.glob(str(path), recursive=True))
    )
    files = {x: _split_of("/".join(x.parts[depth:]), split) for x in sorted(found, key=str) if x.is_file()}
    splits, in_pattern = sorted(set(files.values()) - {""}), _split_of(pattern, "")  # as in test-*.parquet
    wanted = {"", *splits} if held_out else {"", "train", in_pattern}
    if files and (split or wanted.isdisjoint(files.values()) or (held_out and "train" in splits and not in_pattern)):
        wanted = {choose_split(stem, split.lower(), splits, held_out)}
    _warn_left_out(name, [file for file, own in files.items() if own not in wanted], "are not of the split in use")
    return [file for file, own in files.items() if own in wanted]


def _in_folder(folder: Path, split: str, held_out: bool) -> list[Path]:
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():  # from Dataset.save_to_disk
        listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [folder / Path(file["filename"]).name for file in listed]
    if (folder / "dataset_dict.json").exists():
        splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        return _in_folder(folder / Path(choose_split(str(folder), split, splits, held_out)).name, "", held_out)
    files = {
        within: _split_of(within, split)
        for within, file in storage.files_under(folder).items()
        if _DATA_FILE.fullmatch(file.name) and file.name not in _NOT_DATA and "/." not in f"/{within}"
    }
    if not files:
        raise UserError(f"{folder} holds no JSON, Parquet, Arrow, CSV or TSV file.")
    if (splits := sorted(set(files.values()) - {""})) or split:
        split = choose_split(str(folder), split.lower(), splits, held_out)
        _warn_left_out(str(folder), [within for within, own in files.items() if not own], "are named for no split")
    return [folder / within for within, own in files.items() if own == split]


def _split_of(path: str, asked: str) -> str:
    """The split that a path names, if any. The outermost part decides, unless it names `train` and another too."""
    for part in re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", " ", path).lower().split("/"):
        words = set(re.split(r"[^a-z0-9]+", re.sub(r"h[eo]ld.?out|evaluation", "eval", part) + f" {part}"))
        words |= {re.sub(r"(set|data|ing|\d+)$", "", word) for word in words}
        named = [split for split in dict.fromkeys([asked.lower(), *_SPLITS]) if split and split in words]
        if len(named) == 1 or (named and "train" not in named):
            return named[0]
    return ""


def _warn_left_out(name: str, files: Sequence[str | Path], why: str) -> None:
    if files:
        logging.getLogger(__name__).warning(
            "%s: leaving out %d file(s) that %s, such as %s.", name, len(files), why, files[0]
        )


def choose_split(name: str, asked: str, splits: Collection[str], held_out: bool) -> str:
    for split in [asked] if asked else _SPLITS[1:] if held_out else _SPLITS[:1]:
        if split in splits:
            return split
    wanted = asked or ("test or validation" if held_out else "train")
    raise UserError(f"{name} has no {wanted} split. Add :SPLIT to its name; it has {', '.join(splits) or 'none'}.")


def _from_the_hub(name: str, held_out: bool) -> Any:
    """`name` is ID, ID:SUBSET, ID:SPLIT or ID:SUBSET:SPLIT."""
    repository, *parts = re.split(r":(?![^[]*\])", name)  # not within a slice, as in train[:100]
    if len(parts) == 1 and parts[0].startswith(_SPLITS):
        parts.insert(0, "")
    subset, split = [*parts, "", ""][:2]
    with needs_extra("datasets", f"{name} is not a file or a folder, and a dataset on the hub"):
        import datasets
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report each load to a server of its makers
    if not split:
        split = choose_split(name, "", datasets.get_dataset_split_names(repository, subset or None), held_out)
    return datasets.load_dataset(repository, subset or None, split=split)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return False
