"""Which sandbox, and its limits."""

import dataclasses
import math

from jaxrl_llm.errors import UserError

BACKENDS = ("bubblewrap", "podman", "docker")  # "auto" takes the first that is installed and can run the image


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The config's `sandbox` keys."""

    backend: str = "auto"
    image: str = "python:3.12-slim"  # for docker and podman
    seconds: float = 10.0  # of one command
    memory_mb: int = 1024
    processes: int = 64  # threads count too
    disk_mb: int = 256  # of each writable folder
    output_bytes: int = 8192  # of one command

    def __post_init__(self) -> None:
        if self.backend not in ("auto", *BACKENDS):
            raise UserError(f"sandbox.backend is {self.backend!r}: use auto, {', '.join(BACKENDS)}.")
        if not isinstance(self.image, str) or not self.image:
            raise UserError(f"sandbox.image must be the name of an image, not {self.image!r}.")
        # To an engine, 0 is no limit.
        if not isinstance(self.seconds, int | float) or not 0 < self.seconds < math.inf:
            raise UserError(f"sandbox.seconds must be a number above 0, not {self.seconds!r}.")
        for name in ("memory_mb", "processes", "disk_mb", "output_bytes"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise UserError(f"sandbox.{name} must be a whole number above 0, not {value!r}.")
