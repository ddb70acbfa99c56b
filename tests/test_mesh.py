import dataclasses

import numpy as np
import pytest

from jaxrl_llm.parallel import mesh


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"


@pytest.mark.parametrize(
    "shape", [[1, 8, 2, 1, 2], [2, 2, 4, 1, 2], [8, 1, 1, 1, 4], [1, 2, 8, 1, 2], [1, 1, 1, 16, 2]], ids=str
)
def test_context_and_tensor_stay_within_a_host_or_are_warned_of(shape, caplog):
    devices = mesh._arrange(shape, [Gpu(n, slice_index=n % 4) for n in range(32)])
    assert list(devices.shape) == shape and len(set(devices.flat)) == 32
    hosts = np.vectorize(lambda device: device.slice_index)(devices)
    assert not np.ptp(hosts, axis=4).any()
    assert np.ptp(hosts, axis=2).any() == (shape[2] * shape[4] > 8) == ("will be slow" in caplog.text)
