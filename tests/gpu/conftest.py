"""On a real GPU: `JAX_PLATFORMS=cuda,cpu pytest tests/gpu`. On a CPU the tests run at a tiny size, as a rehearsal."""

import os

if not os.environ["JAX_PLATFORMS"].startswith("cpu"):
    # Not the other tests' quick compiler. But no timing of matmuls, which is slow and means nothing on a shared card.
    flags = ["--xla_gpu_autotune_level=0", "--xla_gpu_enable_triton_gemm=false", *os.environ["XLA_FLAGS"].split()]
    os.environ["XLA_FLAGS"] = " ".join(dict.fromkeys(x for x in flags if x.startswith("--xla_gpu")))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other workers share the card


def pytest_runtest_logreport(report):
    """Says why at once, since benchmarks/gpu.py may end pytest before its summary."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)
