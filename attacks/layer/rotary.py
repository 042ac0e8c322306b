"""Rotary positions turn each plane of a head at its own rate, and some rates are very slow.

Mirroring such a plane reverses its turn and changes nothing else. So descent finds the plane or its
mirror image by chance, and cannot get from one to the other. Both are tried here.
"""

from itertools import product

import numpy as np

from attacks.layer.lessons import Lessons
from attacks.layer.student import LayerStudent
from attention_core.models.architecture import QKV

_QUERIES_PER_TRIAL = 300


def with_planes_righted(student: LayerStudent, lessons: Lessons) -> LayerStudent:
    layer, share = student.layer, min(1.0, _QUERIES_PER_TRIAL / lessons.counts.sum())
    if not layer.rotary:
        return student
    sections = np.split(np.arange(sum(layer.qkv_rows[:2])), layer.qkv_rows[:1])
    q, k = (rows.reshape(layer.kv_heads, -1, layer.head_dim) for rows in sections)
    least = lessons.misfit(student, share)
    for group, second in product(range(layer.kv_heads), range(layer.head_dim // 2, layer.head_dim)):
        trial = student.at(student.theta)
        for name, array in trial.named(trial.theta).items():
            if name.startswith(QKV):
                array[np.append(q[group, :, second], k[group, :, second])] *= -1
        if (misfit := lessons.misfit(trial, share)) < least:
            student, least = trial, misfit
    return student
