"""Other people's agents, as they are. Some of them call home by default, so they run where there is only loopback."""

import os

import jax
import psutil
import pytest

from tests.clusters.cluster import require

pytest.register_assert_rewrite("tests.agents.cued")
jax.config.update("jax_num_cpu_devices", 1)  # their prompts are long, and each device would pad one
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}


@pytest.fixture(scope="session", autouse=True)
def only_loopback(tmp_path_factory):
    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    require(up == ["lo"], "only loopback: unshare --net sh -c 'ip link set lo up && pytest tests/agents'")
    os.environ["MSWEA_GLOBAL_CONFIG_DIR"] = str(tmp_path_factory.mktemp("mini"))  # not the user's, which has keys
