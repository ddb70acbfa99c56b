"""On a real GPU: `JAX_PLATFORMS=cuda,cpu pytest tests/gpu`. On a CPU the same tests run at a tiny size, as a rehearsal."""

import os

if not os.environ["JAX_PLATFORMS"].startswith("cpu"):
    os.environ["XLA_FLAGS"] = ""  # the compiler that users get, and not the quick one of the other tests
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other workers share the card
