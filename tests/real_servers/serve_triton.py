"""Serve a model file with Triton, in batches of at most 8. Arguments: the file, and a port.

`half` takes and gives FP16. `two` takes FP32, and gives an FP16 output beside its FP32 one.
"""

import os
import sys
import sysconfig

import numpy as np
from block import Block
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

block = Block(sys.argv[1])


@batch
def half(tokens):
    return {"y": block(tokens)[:, None].astype(np.float16)}


@batch
def two(tokens):
    return {"y": block(tokens)[:, None], "other": np.zeros((len(tokens), 1), np.float16)}


MODELS = {
    "half": (half, np.float16, {"y": np.float16}),
    "two": (two, np.float32, {"y": np.float32, "other": np.float16}),
}

if __name__ == "__main__":
    # Triton's Python backend must load this interpreter's libpython, and not the system's.
    os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
    config = TritonConfig(
        http_address="127.0.0.1", http_port=int(sys.argv[2]), allow_grpc=False, allow_metrics=False
    )
    with Triton(config=config) as triton:
        for name, (function, takes, gives) in MODELS.items():
            triton.bind(
                name,
                function,
                [Tensor(name="tokens", dtype=takes, shape=(-1, block.v.shape[1]))],
                [Tensor(name=output, dtype=type, shape=(1,)) for output, type in gives.items()],
                config=ModelConfig(max_batch_size=8),
            )
        triton.serve()
