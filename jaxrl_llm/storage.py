"""Files and folders that may be local or at a URL. A bucket can't append or rename, and has no empty folders."""

import contextlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from jaxrl_llm.errors import StorageError, UserError, brief, is_outage, writing

T = TypeVar("T")
_STALL_SECONDS = 300
# What S3, Cloud Storage, CloudFront and Azure sign with.
_SIGNATURE = re.compile(r"((x-amz-|x-goog-)?signature|sig)=", re.IGNORECASE)
_SIGNING = re.compile(
    r"(x-(amz|goog)-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|sig|s[et]|sk[te])=",
    re.IGNORECASE,
)
_RETRY_SECONDS = (1, 2, 4, 8, 15)


def is_url(name: str | Path) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+://", str(name)))


def locate(name: str) -> Path:
    """For a URL, an object with the methods of a Path, on the fsspec file system of its scheme."""
    if not is_url(name):
        return Path(name).expanduser()
    import upath

    scheme, _, rest = name.partition("://")
    if scheme == "file":
        return Path(upath.UPath(name).path)
    if "@" in rest.partition("/")[0] and scheme in ("http", "https", "ftp", "sftp"):
        raise UserError(f"A {scheme}:// address can't hold a user or a password.")
    try:
        path = upath.UPath(f"gs://{rest}" if scheme == "gcs" else name, **_options(scheme))
        _ = path.fs
    except (ImportError, ValueError) as error:
        fix = {"gs": "pip install '.[gcs]' in the repository", "s3": "pip install s3fs"}.get(scheme)
        raise UserError(f"Can't use {name}: {brief(error)}." + (f" Run {fix}." if fix else "")) from error
    return cast(Path, path)


def locate_output(name: str) -> Path:
    if is_url(name) and re.search(r"[*?[]", name):  # fsspec would delete whatever matches
        raise UserError(f"Can't write to {name}: a URL's *, ? and [ are read as wildcards. Choose another name.")
    return locate(name)


def absolute(path: Path) -> Path:
    return path if is_url(path) else path.resolve()


def storing(path: Path) -> contextlib.AbstractContextManager[None]:
    """Reports a failed write. Each cloud's client has errors of its own."""
    return writing(path, Exception if is_url(path) else OSError)


def make_folder(path: Path) -> None:
    if not is_url(path):  # where it would try to create the bucket
        path.mkdir(parents=True, exist_ok=True)


def children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def append(path: Path, text: str) -> None:
    """Appends to a local file."""
    with storing(path):
        _write(path, [text.encode()], "ab")


def replace(path: Path, content: str | bytes | Iterable[bytes]) -> None:
    """A reader sees the old content or the new, never a part. A local file takes pieces as they are made."""
    pieces = [content.encode()] if isinstance(content, str) else [content] if isinstance(content, bytes) else content
    if is_url(path):
        data = b"".join(pieces)
        with storing(path):
            _remote(path).fs.pipe_file(_remote(path).path, data)
        return
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")  # no user's file, or other writer's
    try:
        with storing(path):
            _write(partial, pieces, "xb")
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def remove(folder: Path) -> None:
    with storing(folder), contextlib.suppress(FileNotFoundError):
        if is_url(folder):
            _remote(folder).fs.rm(_remote(folder).path, recursive=True)
        else:
            shutil.rmtree(folder)


def upload(local: Path, folder: Path, last: str = "") -> None:
    """Moves a local folder's files. The one named `last` goes after the others, so it shows that they are there."""
    with storing(folder):
        for file in sorted(filter(Path.is_file, local.rglob("*")), key=lambda file: file == local / last):
            _remote(folder).fs.put_file(str(file), _remote(folder / file.relative_to(local).as_posix()).path)
            file.unlink()


def download(file: Path, local: Path) -> None:
    local.parent.mkdir(parents=True, exist_ok=True)
    retried(lambda: _remote(file).fs.get_file(_remote(file).path, str(local)))


def unsigned_query(url: str) -> list[str]:
    """The parameters that may choose what the URL names: all but those of a signature, if it has one."""
    parameters = list(filter(None, url.partition("?")[2].split("&")))
    return [x for x in parameters if not _SIGNING.match(x)] if any(map(_SIGNATURE.match, parameters)) else parameters


def retried(request: Callable[[], T]) -> T:
    """Repeats the request through an outage of up to half a minute."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            if not is_outage(error):
                raise
        time.sleep(seconds)
    return request()


def files_under(folder: Path) -> dict[str, Path]:
    """Every file below `folder`, by its relative path."""
    if not is_url(folder):
        return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    root = _remote(folder).path.rstrip("/")
    names = (name.removeprefix(f"{root}/") for name in sorted(_remote(folder).fs.find(root)))
    return {name: folder / name for name in names if name and not name.endswith("/")}


def version_of(file: Path) -> str | None:
    """Changes whenever the file at a URL does. None if there is no such file; unlike `exists`, a failure raises."""
    try:
        facts = retried(lambda: _remote(file).fs.info(_remote(file).path))
    except FileNotFoundError as error:
        # fsspec reports any HTTP failure so. A bucket that can't be listed answers 403 for a missing file.
        if str(file).startswith("http") and getattr(error.__cause__, "status", None) not in (403, 404, 410):
            raise OSError(f"{file}: {error.__cause__}") from error
        return None
    return repr(sorted((name, str(value)) for name, value in facts.items() if name != "url"))


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """For a library that writes only local files: `folder` itself, or one that is uploaded to it at the end."""
    if not is_url(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="jaxrl_llm-") as local:
        try:
            yield Path(local)
        except BaseException:
            with contextlib.suppress(StorageError):  # a log matters most now, but must not hide the error
                upload(Path(local), folder)
            raise
        upload(Path(local), folder)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl_llm" / name


def _write(path: Path, pieces: Iterable[bytes], mode: str) -> None:
    with path.open(mode) as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())  # on disk before the checkpoint that follows it


def _options(scheme: str) -> dict[str, Any]:
    if scheme in ("http", "https"):
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)
        return {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    # Other processes write there too, so a listing can't be kept.
    return {"use_listings_cache": False} | ({"requests_timeout": _STALL_SECONDS} if scheme in ("gs", "gcs") else {})


def _remote(path: Path) -> Any:
    """For the type checker: a URL's path also has fsspec's `fs` and `path`."""
    return path
