"""Tells one model from another, wherever its files are kept and however its tensors are divided among them."""

import contextlib
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxrl_llm import storage
from jaxrl_llm.models.architecture import flat
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.models.hf.tensor_files import DTYPES, locate_tensors, open_tensors

_BLOCK_BYTES = 2**22
_CACHED_FROM_BYTES = 2**26
_THREADS = 8
_SAMPLE_TEXT = "It's 12,345.6 °C in McMurdo, isn't it?\n\n\tdef f(x):  return x/2  # 温度 🙂 "


def of_weights(source: Pretrained) -> str:
    """Hashes every byte, an adapter's too. It begins with format 1's fingerprint, a hash of each tensor's first row."""
    first_rows = hashlib.sha256()
    with open_tensors(source) as tensors:
        for name, tensor in sorted(tensors.items()):
            if tensor.get_dtype() in DTYPES:
                first_rows.update(name.encode() + (tensor[:1] if len(tensor.get_shape()) > 1 else tensor[:]).tobytes())
    for name, value in sorted(source.adapter.tensors.items()) if source.adapter else ():
        first_rows.update(name.encode() + value.tobytes())
    with ThreadPoolExecutor(_THREADS) as threads:
        digests = {name: x for file in threads.map(_tensor_digests, source.weight_files) for name, x in file.items()}
    return first_rows.hexdigest()[:16] + of_data([digests, source.adapter and source.adapter.lora.scale])


def matches(recorded: str | None, now: str | None) -> bool:
    """Format 1 recorded only the beginning."""
    return now.startswith(recorded) if recorded and now else recorded == now


def of_settings(source: Pretrained) -> dict[str, Any]:
    """All but the weights and the chat template that a model's results depend on, as plain data."""
    tokenizer = source.tokenizer
    tokens = [tokenizer.get_vocab(), tokenizer.encode(_SAMPLE_TEXT), tokenizer.bos_token, tokenizer.eos_token]
    settings = {name: value for name, value in flat(source.arch).items() if name != "max_positions"}
    return json.loads(json.dumps(settings | {"tokenizer": of_data(tokens), "stop tokens": source.stop_ids}))


def of_data(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _tensor_digests(path: Path) -> dict[str, str]:
    """A large file is read again only once it has been written to, since a 70B model takes minutes."""
    facts = path.stat()
    key = of_data([str(path.resolve()), facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns])
    cached = storage.cache_folder("fingerprints") / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(cached.read_bytes())
    digests = {}
    with path.open("rb") as file:
        for name, span in locate_tensors(path).items():
            digest = hashlib.sha256()
            file.seek(span.start)
            for start in span[::_BLOCK_BYTES]:
                digest.update(file.read(min(_BLOCK_BYTES, span.stop - start)))
            digests[name] = digest.hexdigest()
    if facts.st_size >= _CACHED_FROM_BYTES:
        with contextlib.suppress(OSError):  # a read-only home costs only time
            cached.parent.mkdir(parents=True, exist_ok=True)
            cached.write_text(json.dumps(digests))
    return digests
