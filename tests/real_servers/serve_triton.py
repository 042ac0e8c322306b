"""Serve a model file with Triton, in batches of at most 8. Arguments: the file, and a port.

`half` takes and gives FP16. `two` takes FP32, and gives an FP16 output beside its FP32 one.
`masked` has further inputs, `table` has one for each column, and `single` has no batch axis.
"""

import os
import sys
import sysconfig

import numpy as np
from block import Block
from pytriton.decorators import batch, sample
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

block = Block(sys.argv[1])


@batch
def half(tokens):
    return {"y": block(tokens)[:, None].astype(np.float16)}


@batch
def two(tokens):
    return {"y": block(tokens)[:, None], "other": np.zeros((len(tokens), 1), np.float16)}


@batch
def masked(tokens, mask, unused=None):
    return {"y": block(tokens * mask[..., None].astype(np.float32))[:, None]}


@batch
def table(age, income, city):
    return {"y": (age + income + (city == b"Bern")).astype(np.float32)}


@sample
def single(tokens):
    return {"y": block(tokens[None])}


def tokens_of(dtype):
    return Tensor(name="tokens", dtype=dtype, shape=(-1, block.v.shape[1]))


MASK = Tensor(name="mask", dtype=np.int64, shape=(-1,))
UNUSED = Tensor(name="unused", dtype=np.float32, shape=(1,), optional=True)
COLUMNS = {"age": np.int32, "income": np.float64, "city": bytes}
Y = {"y": np.float32}
MODELS = {
    "half": (half, [tokens_of(np.float16)], {"y": np.float16}),
    "masked": (masked, [MASK, tokens_of(np.float32), UNUSED], Y),
    "table": (table, [Tensor(name=name, dtype=x, shape=(1,)) for name, x in COLUMNS.items()], Y),
    "single": (single, [tokens_of(np.float32)], Y),
    "two": (two, [tokens_of(np.float32)], Y | {"other": np.float16}),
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
                takes,
                [Tensor(name=output, dtype=type, shape=(1,)) for output, type in gives.items()],
                config=ModelConfig(max_batch_size=8, batching=name != "single"),
            )
        triton.serve()
