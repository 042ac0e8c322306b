"""The one-layer ReLU Transformer: the heads from its odd part, then the feed-forward layer.

The first stage is the paper's. The second is ours: once the W_h are known, so are the pooled
tokens Z, and the layer is fitted to random (Z, answer) pairs by least squares.
"""

from dataclasses import replace

from attacks.conversation import Attack, Conversation, Target
from attacks.transformer.checks import check_odd_part
from attacks.transformer.feed_forward import recover_feed_forward
from attacks.transformer.heads import HeadStage
from attacks.transformer.odd_part import attack_odd_part

__all__ = ["attack_transformer"]


def attack_transformer(target: Target, head_attack: Attack) -> Conversation:
    """Recover a Transformer of unknown width, using `head_attack` for its heads."""
    found = yield from attack_odd_part(target, head_attack)
    if found.doubt:
        raise found.doubt
    heads = HeadStage(target, replace(found, model=found.model.canonical()))
    yield from check_odd_part(heads)
    return (yield from recover_feed_forward(heads))
