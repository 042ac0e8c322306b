"""A float32 attention block in plain numpy, for servers whose environment lacks this project."""

import json
from pathlib import Path

import numpy as np


class Block:
    def __init__(self, model_file):
        heads = json.loads(Path(model_file).read_text())["heads"]
        self.W, self.v = (np.array([h[name] for h in heads], dtype=np.float32) for name in "Wv")

    def __call__(self, tokens):
        """(batch, length, dim) to (batch,)."""
        x = np.asarray(tokens, dtype=np.float32)
        scores = np.einsum("bni,hij,bj->bhn", x, self.W, x[:, -1])
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        return np.einsum("bhn,bni,hi->b", weights, x, self.v)
