"""An array as text for JSON: NumPy's file format, in base64. vLLM sends a sequence's experts so too."""

import base64
import io

import numpy as np


def array_as_text(array: np.ndarray) -> str:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def array_from_text(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
