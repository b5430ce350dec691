"""The supervised contrastive loss (Khosla et al., 2020), as Supervised Contrastive Replay uses it."""

import torch
from torch import Tensor


def supervised_contrast(embeddings: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """The mean, over anchors, of -log p(positive), where p is a softmax over all the other embeddings.

    `embeddings` [B, D] have unit length, and an anchor's positives share its label in `labels` [B].
    An anchor that has none is left out, and still serves as a negative.
    """
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    scores = embeddings @ embeddings.T / temperature
    log_chance = scores.masked_fill(itself, torch.finfo(scores.dtype).min).log_softmax(dim=1)
    positive = (labels[:, None] == labels) & ~itself
    counts = positive.sum(dim=1)
    by_anchor = -log_chance.where(positive, 0).sum(dim=1) / counts.clamp(min=1)
    return by_anchor.sum() / (counts > 0).sum().clamp(min=1)
