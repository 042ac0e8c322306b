"""Serve a model file with kserve, v1 and v2. Arguments: the file, and a port."""

import sys

import kserve
import numpy as np
import pandas as pd
import uvicorn
from block import Block
from kserve.model_server import app
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer
from kserve.utils.utils import get_predict_input, get_predict_response


class Served(kserve.Model):
    """Over v2 it returns two numbers per sequence, and the second is the block's."""

    def __init__(self, name, model_file, datatype):
        super().__init__(name)
        self.datatype = datatype
        self.block = Block(model_file)
        self.ready = True

    async def get_input_types(self):
        return [
            {"name": "tokens", "datatype": self.datatype, "shape": [-1, -1, self.block.v.shape[1]]}
        ]

    async def get_output_types(self):
        return [{"name": "scores", "datatype": "FP32", "shape": [-1, 2]}]

    def predict(self, payload, headers=None):
        if not isinstance(payload, kserve.InferRequest):
            return {"predictions": self.block(payload["instances"]).tolist()}
        y = self.block(payload.get_input_by_name("tokens").as_numpy())
        scores = kserve.InferOutput("scores", [len(y), 2], "FP32")
        scores.set_data_from_numpy(np.stack([np.zeros_like(y), y], axis=1), binary_data=False)
        return kserve.InferResponse(payload.id or "0", self.name, [scores])


class Table(kserve.Model):
    """It reads and answers a DataFrame, as kserve's scikit-learn server does."""

    def __init__(self):
        super().__init__("table")
        self.ready = True

    def predict(self, payload, headers=None):
        rows = get_predict_input(payload)
        y = (rows.age + rows.income + (rows.city == "Bern")).to_numpy()
        return get_predict_response(payload, pd.DataFrame({"1": y, "0": -y}), self.name)


if __name__ == "__main__":
    # kserve's own start-up binds every interface, so its application is served here instead.
    models = kserve.ModelRepository()
    models.update(Served("block", sys.argv[1], "FP32"))
    models.update(Served("half", sys.argv[1], "FP16"))
    models.update(Table())
    rest = RESTServer(app, DataPlane(models), ModelRepositoryExtension(models), http_port=0)
    rest.create_application()
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
