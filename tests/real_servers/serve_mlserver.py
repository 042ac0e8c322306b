"""Serve a model file with MLServer and adaptive batching. Arguments: the file, and a port."""

import asyncio
import sys

from block import Block
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse, MetadataTensor

block = Block(sys.argv[1])


class Served(MLModel):
    async def predict(self, payload):
        y = block(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])


async def main():
    settings = Settings(
        host="127.0.0.1",
        http_port=int(sys.argv[2]),
        grpc_port=0,
        metrics_endpoint=None,
        parallel_workers=0,
        debug=False,
    )
    tokens = MetadataTensor(name="tokens", datatype="FP32", shape=[-1, -1, block.v.shape[1]])
    model = ModelSettings(
        name="block", implementation=Served, inputs=[tokens], max_batch_size=4, max_batch_time=0.02
    )
    await MLServer(settings).start([model])


if __name__ == "__main__":
    asyncio.run(main())
