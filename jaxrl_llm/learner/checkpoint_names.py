"""Which folders are checkpoints. The launchers ask too, so this imports no JAX."""

from pathlib import Path

from jaxrl_llm import storage

MARKER = "commit_success.txt"  # Orbax's


def saved_steps(folder: Path) -> list[int]:
    """The complete ones. A local checkpoint gets its bare number as a name only then, and one in a bucket a marker."""
    return sorted(
        int(path.name)
        for path in storage.children(folder)
        if path.name.isdecimal() and (storage.version_of(path / MARKER) if storage.is_url(folder) else path.is_dir())
    )


def names_a_checkpoint(spec: str) -> bool:
    if not spec.rstrip("/").rpartition("/")[2].isdecimal():
        return False
    named = storage.locate(spec)
    return named.parent.name == "checkpoints" or (named.parent / "checkpoints").is_dir()
