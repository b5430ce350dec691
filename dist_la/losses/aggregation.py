"""The Local Aggregation loss (Zhuang, Zhai and Yamins, 2019)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.memory import MemoryBank, Queries
from dist_la.bank.selection import Neighbours
from dist_la.errors import UsageError
from dist_la.losses.terms import Terms, share_of_batch

EPSILON = 1e-7
MIN_TEMPERATURE = 0.003  # below this, exp(-2 / τ) leaves float64


def local_aggregation_loss(
    embeddings: Tensor,
    ids: Tensor | Sequence[int],
    bank: MemoryBank,
    labels: Tensor,
    k: int = 4096,
    temperature: float = 0.07,
    weights: Tensor | None = None,
) -> Tensor:
    """The mean loss of this rank's unit `embeddings` [b, D], of the images `ids` [b]. Every rank calls this.

    `labels` [H, this rank's rows] come from `cluster`. With `weights` [b], the result is scaled so that
    its average over the ranks, which is what DDP follows, is the weighted mean over all of them.
    """
    queries = bank.gather(embeddings, ids, weights)
    terms, _ = local_aggregation(queries, bank, labels, k, temperature)
    divisor = max(1, len(embeddings)) if weights is None else share_of_batch(queries, bank.world.size)
    return terms.attach(embeddings, queries, divisor)


@torch.no_grad()
def local_aggregation(
    queries: Queries, bank: MemoryBank, labels: Tensor, k: int, temperature: float
) -> tuple[Terms, Tensor]:
    """-log(Σ_close exp s / Σ_background exp s + ε), and [B] how many background neighbours are close."""
    if labels.ndim != 2 or labels.shape[1] != len(bank.rows):
        raise UsageError(f"labels must have shape [H, {len(bank.rows)}], this rank's rows, not {list(labels.shape)}")
    if k < 1 or temperature < MIN_TEMPERATURE:
        raise UsageError(f"k must be at least 1, and the temperature at least {MIN_TEMPERATURE}")
    background = bank.nearest(queries.vectors, k)
    close = _is_close(background, queries, bank, torch.as_tensor(labels, device=bank.rows.device).T)

    weight = background.cosine.double().sub_(1).div_(temperature).exp_()
    close_weight = weight * close
    sums = torch.stack([background.sum(values) for values in (weight, close_weight, close.double())])
    total, close_total, num_close = bank.world.reduce(sums)
    ratio = close_total / total

    # The loss's slope in a row's cosine is weight · (ratio - [close]) / (total · (ratio + ε) · τ).
    scale = 1 / (total * (ratio + EPSILON) * temperature)
    slope = weight.mul_(ratio.index_select(0, background.query)).sub_(close_weight)
    slope = slope.mul_(scale.index_select(0, background.query)).float()
    gradients = F.embedding_bag(
        background.row, bank.rows, background.starts(), mode="sum", per_sample_weights=slope, include_last_offset=True
    )
    return Terms(-(ratio + EPSILON).log().float(), bank.world.reduce(gradients)), num_close


def _is_close(background: Neighbours, queries: Queries, bank: MemoryBank, labels: Tensor) -> Tensor:
    """[P] whether the row shares a cluster with its query's own row. `labels` are [n, H]."""
    places, local = bank.owned(queries.ids)
    own = labels.new_zeros(len(queries.ids), labels.shape[1], dtype=torch.int32)
    own[places] = labels[local].int()
    bank.world.reduce(own)
    theirs = labels.index_select(0, background.row).int()
    return theirs.bitwise_xor_(own.index_select(0, background.query)).amin(dim=1) == 0
