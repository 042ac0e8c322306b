"""Running an attack in process and scoring it against the truth."""

import numpy as np

import extractor
from attention_core import AttentionModel
from victim_server import Victim


def extract(truth, precision="digits:180", victim=None, **settings):
    """The result, and the copy's true error: infinite if there is none or its heads differ."""
    if "max_heads" not in settings:
        settings.setdefault("heads", truth.heads)
    result = extractor.attack(Victim(truth, precision, seed=0, **victim or {}), **settings)
    error = extractor.compare(truth, result.model).error if result.model else None
    return result, np.inf if error is None else error


def scaled(model, times):
    parts = (model.W, model.v, model.b, model.offset)
    return AttentionModel(*(part.values * times for part in parts))


def with_close_heads(model, distance):
    W = model.W.values.copy()
    W[1] = W[0] + distance * W[1]
    return AttentionModel(W, model.v)
