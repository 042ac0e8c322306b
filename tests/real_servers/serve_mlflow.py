"""Serve a model file with MLflow's scoring server. Arguments: the file, and a socket's fd."""

import socket
import sys
import tempfile

import mlflow.pyfunc
import numpy as np
import uvicorn
from block import Block
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types import Schema, TensorSpec


class Served(mlflow.pyfunc.PythonModel):
    def __init__(self, model_file):
        self.block = Block(model_file)

    def predict(self, context, model_input, params=None):
        return self.block(model_input["tokens"])


if __name__ == "__main__":
    model = Served(sys.argv[1])
    tokens = TensorSpec(np.dtype("float32"), (-1, -1, model.block.v.shape[1]), "tokens")
    with tempfile.TemporaryDirectory() as folder:
        signature = ModelSignature(Schema([tokens]))
        mlflow.pyfunc.save_model(
            folder, python_model=model, signature=signature, pip_requirements=["numpy"]
        )
        app = scoring_server.init(mlflow.pyfunc.load_model(folder))  # as `mlflow models serve` does
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    server.run([socket.socket(fileno=int(sys.argv[2]))])
