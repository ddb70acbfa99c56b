"""On a real GPU: `JAX_PLATFORMS=cuda,cpu pytest tests/gpu`. On a CPU the tests run at a tiny size, as a rehearsal."""

import os

if not os.environ["JAX_PLATFORMS"].startswith("cpu"):
    # The compiler that users get, and not the quick one of the other tests.
    os.environ["XLA_FLAGS"] = " ".join(x for x in os.environ["XLA_FLAGS"].split() if x.startswith("--xla_gpu"))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other workers share the card
