"""Seeded random numbers, in a stream of their own for each purpose."""

import zlib

import numpy as np

from attention_core.errors import InputError


def random_stream(purpose: str, seed: int | None) -> np.random.Generator:
    """Make a generator for one purpose, so that an attack's seed never replays a model's draws."""
    if seed is not None and seed < 0:
        raise InputError(f"the seed must be 0 or more, not {seed}")
    key = zlib.crc32(purpose.encode())
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(key,)))
