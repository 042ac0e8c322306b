"""Serve a model file with MLflow's scoring server. Arguments: the file, and a port.

Its signature is inferred from an example, so it takes sequences of that length only.
"""

import sys
import tempfile

import mlflow.pyfunc
import numpy as np
import uvicorn
from block import Block
from mlflow.models import infer_signature
from mlflow.pyfunc import scoring_server


class Served(mlflow.pyfunc.PythonModel):
    def __init__(self, model_file):
        self.block = Block(model_file)

    def predict(self, context, model_input, params=None):
        return self.block(model_input)


if __name__ == "__main__":
    model = Served(sys.argv[1])
    example = np.zeros((2, 6, model.block.v.shape[1]), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        signature = infer_signature(example, model.block(example))
        mlflow.pyfunc.save_model(
            folder, python_model=model, signature=signature, pip_requirements=["numpy"]
        )
        app = scoring_server.init(mlflow.pyfunc.load_model(folder))  # as `mlflow models serve` does
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
