"""Instance recognition (Wu et al., 2018): an image against its own row and uniformly drawn others.

A step's queries share their negatives, which makes scoring them one small matrix product. Each query's
loss has the same distribution as with negatives of its own. Every rank calls these functions, with
the same `negatives` [M], which are ids.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.memory import MemoryBank, Queries
from dist_la.losses.terms import Terms


@torch.no_grad()
def estimate_log_partition(queries: Queries, bank: MemoryBank, negatives: Tensor, temperature: float) -> float:
    """log Z for `nce`, where Z is N times the mean of exp s."""
    scores = queries.vectors @ bank.rows[bank.owned(negatives)[1]].T / temperature
    total = bank.world.reduce(scores.double().exp().sum())
    return math.log(bank.size * total.item() / (len(scores) * len(negatives)))


@torch.no_grad()
def nce(queries: Queries, bank: MemoryBank, negatives: Tensor, temperature: float, log_partition: float) -> Terms:
    """-log(p / (p + c)) - Σ_negatives log(c / (p + c)), with p = exp(s) / Z and c = M / N."""
    places, own, own_scores, others, scores = _score(queries, bank, negatives, temperature)
    offset = log_partition + math.log(len(negatives) / bank.size)  # s - offset = log(p / c)
    values = F.softplus(scores - offset).sum(dim=1).index_add_(0, places, F.softplus(offset - own_scores))
    gradients = (scores - offset).sigmoid() @ others
    gradients.index_add_(0, places, -(offset - own_scores).sigmoid()[:, None] * own)
    return Terms(bank.world.reduce(values), bank.world.reduce(gradients) / temperature)


@torch.no_grad()
def info_nce(queries: Queries, bank: MemoryBank, negatives: Tensor, temperature: float) -> Terms:
    """The cross-entropy of the own row among the negatives."""
    places, own, own_scores, others, scores = _score(queries, bank, negatives, temperature)
    parts = scores.new_zeros(len(scores), 2)  # this rank's log Σ exp over the negatives, and the own row's score
    parts[:, 0], parts[places, 1] = scores.logsumexp(dim=1), own_scores
    parts = bank.world.stack(parts)
    positive = parts[..., 1].sum(dim=0)
    log_total = torch.logaddexp(parts[..., 0].logsumexp(dim=0), positive)
    gradients = (scores - log_total[:, None]).exp_() @ others
    gradients.index_add_(0, places, (own_scores - log_total[places]).expm1()[:, None] * own)
    return Terms(log_total - positive, bank.world.reduce(gradients) / temperature)


def _score(queries: Queries, bank: MemoryBank, negatives: Tensor, temperature: float) -> tuple[Tensor, ...]:
    """The queries whose rows lie here, those rows and their scores; the negatives that lie here and theirs."""
    places, local = bank.owned(queries.ids)
    own, others = bank.rows[local], bank.rows.index_select(0, bank.owned(negatives)[1])
    scaled = queries.vectors / temperature
    return places, own, (scaled[places] * own).sum(dim=1), others, scaled @ others.T
