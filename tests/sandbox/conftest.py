import secrets
import tempfile
from pathlib import Path

import pytest

from jaxrl_llm.sandbox import Settings
from tests.clusters.cluster import require_programs
from tests.sandbox import machine
from tests.sandbox.tools import Tools

MARK = f"sandbox{secrets.token_hex(4)}"  # tells these tests' sandboxes from any others on the machine
IMAGE = f"localhost/{MARK}"


@pytest.fixture(scope="session")
def podman_folder():
    """Child processes inherit the variables that point podman here."""
    with tempfile.TemporaryDirectory(prefix=MARK) as name, pytest.MonkeyPatch.context() as patch:  # short, for sockets
        for variable, value in machine.podman_variables(Path(name)).items():
            patch.setenv(variable, value)
        machine.import_image(Path(name), IMAGE)
        yield Path(name)
        machine.podman("rm", "--all", "--force", "--time=0")


@pytest.fixture(scope="module", params=["bubblewrap", "podman"])
def settings(request):
    """With small limits, but for time: a test that waits for that limit lowers it."""
    if request.param == "bubblewrap":
        require_programs("bwrap", machine.PYTHON)
    else:
        request.getfixturevalue("podman_folder")
    settings = Settings(backend=request.param, image=IMAGE, seconds=60, memory_mb=256, processes=16, disk_mb=8)
    yield settings
    assert machine.left_behind(settings) == []


@pytest.fixture(scope="module")
def shared_tools(settings):
    with Tools(settings) as tools:
        yield tools


@pytest.fixture
def tools(shared_tools):
    """A module's tests share a sandbox, so each also shows that the last one did it no harm."""
    yield shared_tools
    assert shared_tools.bash("cd; rm -rf /workspace/* /tmp/* /dev/shm/*; echo alive") == "alive"
