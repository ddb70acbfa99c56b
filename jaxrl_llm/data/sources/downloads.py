"""Data files at URLs, copied once to each machine and again when they change."""

import base64
import email.message
import hashlib
import json
import re
import shutil
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import filelock

from jaxrl_llm import storage
from jaxrl_llm.errors import UserError, writing

_STALL_SECONDS = 60
_LOCK_SECONDS = 4 * 3600  # another process of this machine is downloading the same file


def local_copy(url: Path | str) -> Path:
    """`url` is a bucket's path, or a web address that is sent exactly as it is. Each call checks for a new version."""
    name = [str(url).partition("?")[0], *storage.unsigned_query(str(url))]
    folder = storage.cache_folder("data") / hashlib.sha256(json.dumps(name).encode()).hexdigest()[:32]
    file, stamp, partial = (folder / name for name in ("content", "version.json", "partial"))
    with writing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # the rows may be private
    with filelock.FileLock(folder / "lock", timeout=_LOCK_SECONDS):
        known = json.loads(stamp.read_bytes()) if stamp.exists() and file.exists() else {}
        try:
            if isinstance(url, str):
                version = storage.retried(lambda: _from_the_web(url, known, partial))
            else:
                version = _from_a_bucket(url, known, partial)
            if version is not None:
                stamp.unlink(missing_ok=True)
                partial.replace(file)
                storage.replace(stamp, json.dumps(version))
        finally:
            partial.unlink(missing_ok=True)
    return file


def _from_a_bucket(file: Path, known: dict[str, str], target: Path) -> dict[str, str] | None:
    """Returns the version that it downloaded, or None if `known` is still the current one."""
    version = {"digest": hashlib.sha256(str(storage.version_of(file)).encode()).hexdigest()}
    if version == known:
        return None
    storage.download(file, target)
    return version


def _from_the_web(url: str, known: dict[str, str], target: Path) -> dict[str, str] | None:
    """As `_from_a_bucket`. A version is the headers that ask for the file only if it has changed."""
    try:
        with urllib.request.urlopen(_request(url, known), timeout=_STALL_SECONDS) as response, target.open("wb") as out:
            shutil.copyfileobj(response, out)
            if response.length:  # what the server promised, and didn't send
                raise ConnectionError("the download was cut short")
            return _conditions(response.headers)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == 304 and known:
            return None
        raise


def _request(url: str, headers: dict[str, str]) -> urllib.request.Request:
    if not re.fullmatch(r"[!-~]+", url):  # Python's own message would quote the query
        raise UserError(f"{url.partition('?')[0]}: write a URL's spaces and other special characters as %XX.")
    credentials, _, host = (parts := urllib.parse.urlsplit(url)).netloc.rpartition("@")
    if not re.fullmatch(r"(\[.*\]|[^:]+)(:\d*)?", host):
        raise UserError(f"{url} is not a URL. Write a password's special characters as %XX.")
    request = urllib.request.Request(url.replace(parts.netloc, host, 1), headers=headers)
    if credentials:
        pair = urllib.parse.unquote_to_bytes(credentials + ":" * (":" not in credentials))
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    return request


def _conditions(headers: email.message.Message) -> dict[str, str]:
    if tag := headers["ETag"]:
        return {"If-None-Match": tag}
    # A file that was changed in this very second could change again, and keep its time.
    return {"If-Modified-Since": time} if (time := headers["Last-Modified"]) not in (None, headers["Date"]) else {}
