"""An ordinary prediction service, which knows nothing of the extractor.

WEIGHTS=digits.safetensors uvicorn app:app
"""

import os

import torch
from fastapi import FastAPI, HTTPException
from model import build
from pydantic import BaseModel
from safetensors.torch import load_file

reader = build().eval()
reader.load_state_dict(load_file(os.environ["WEIGHTS"]))
app = FastAPI()


class Images(BaseModel):
    instances: list[list[list[float]]]


@app.post("/predict")
def predict(request: Images) -> dict[str, list[list[float]]]:
    images = torch.tensor(request.instances)
    if images.shape[1:] != (8, 8) or images.min() < 0 or images.max() > 1:
        raise HTTPException(422, "an image is 8 rows of 8 pixels, each from 0 to 1")
    with torch.no_grad():
        return {"predictions": reader(images).tolist()}
