import secrets

import pytest

from jaxrl_llm.sandbox import Settings
from tests.clusters.cluster import require_programs
from tests.sandbox import machine
from tests.sandbox.tools import Tools

MARK = f"sandbox{secrets.token_hex(4)}"  # tells these tests' sandboxes from any others on the machine
IMAGE = f"localhost/{MARK}"


@pytest.fixture(scope="session")
def podman_image():
    with machine.own_podman(MARK):
        yield machine.import_image(IMAGE)


@pytest.fixture(scope="session")
def docker_image(podman_image):
    with machine.own_docker():
        yield podman_image


@pytest.fixture(scope="module", params=["bubblewrap", "podman", pytest.param("docker", marks=pytest.mark.wide)])
def settings(request):
    """With small limits, but for time: a test that waits for that limit lowers it."""
    if request.param == "bubblewrap":
        require_programs("bwrap", machine.PYTHON)
    else:
        request.getfixturevalue(f"{request.param}_image")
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
