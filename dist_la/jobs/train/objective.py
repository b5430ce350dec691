"""The loss of one step: instance recognition, Local Aggregation, and the term of several views."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.memory import Queries
from dist_la.data.loader import Batch
from dist_la.data.randomness import uniform
from dist_la.jobs.train.method import InstanceSettings
from dist_la.jobs.train.settings import TrainSettings
from dist_la.jobs.train.state import State
from dist_la.losses.aggregation import local_aggregation
from dist_la.losses.instance import estimate_log_partition, info_nce, nce
from dist_la.losses.terms import Terms, share_of_batch
from dist_la.losses.views import view_contrast

_NEGATIVES_STREAM = 201


@dataclass(frozen=True)
class Outcome:
    loss: Tensor  # this rank's part, ready for `backward`
    rows: Queries  # what the bank moves towards
    figures: dict[str, Tensor]  # means over all ranks' images

    def read_figures(self) -> dict[str, float]:
        """In one transfer from the device."""
        values = torch.stack([value.float() for value in self.figures.values()]).tolist() if self.figures else []
        return dict(zip(self.figures, values, strict=True))


def compute_loss(embeddings: Tensor, batch: Batch, state: State, settings: TrainSettings) -> Outcome:
    """`embeddings` are [views, b, D]. Local Aggregation applies once there is a clustering. Every rank calls this."""
    bank = state.bank
    views = bank.gather_views(embeddings, batch.ids, batch.weights)
    rows = first = views[0]
    if not len(first.ids):  # every image of the step was unreadable
        return Outcome(embeddings.sum() * 0, rows, {})
    parts: list[tuple[str, float, int, Terms]] = []  # name, weight, view, terms
    figures: dict[str, Tensor] = {}

    if settings.second_view.enabled:
        by_view = view_contrast(views, settings.second_view.temperature, bank.world)
        parts += [("instance", 1 / len(views), view, terms) for view, terms in enumerate(by_view)]
        rows = replace(first, vectors=F.normalize(torch.stack([view.vectors for view in views]).sum(dim=0)))
    elif state.labels is None:
        parts.append(("instance", 1, 0, _recognise_instances(first, state, settings.ir, settings.seed)))
    if state.labels is not None:
        terms, num_close = local_aggregation(first, bank, state.labels, settings.la.k, settings.la.temperature)
        parts.append(("aggregation", settings.la.weight, 0, terms))
        figures |= {
            "neighbours/background": num_close.new_full((), min(settings.la.k, bank.size)),
            "neighbours/close": num_close.mean(),
            "neighbours/no_close_share": (num_close == 0).double().mean(),
        }

    divisor = share_of_batch(first, bank.world.size)
    loss = torch.stack([weight * terms.attach(embeddings[v], views[v], divisor) for _, weight, v, terms in parts]).sum()
    for name, weight, _, terms in parts:
        for key in ("loss", f"losses/{name}"):
            figures[key] = weight * terms.values.mean() + figures.get(key, 0)
    return Outcome(loss, rows, figures | _spread(first.vectors))


def _recognise_instances(queries: Queries, state: State, ir: InstanceSettings, seed: int) -> Terms:
    bank = state.bank
    draws = uniform((seed, state.step, _NEGATIVES_STREAM), np.arange(ir.negatives))[:, 0]
    negatives = torch.from_numpy(draws * bank.size).long().to(bank.rows.device)
    if ir.loss == "infonce":
        return info_nce(queries, bank, negatives, ir.temperature)
    if state.log_partition is None:
        state.log_partition = estimate_log_partition(queries, bank, negatives, ir.temperature)
    return nce(queries, bank, negatives, ir.temperature, state.log_partition)


def _spread(vectors: Tensor) -> dict[str, Tensor]:
    """How alike the step's embeddings are, and over how many directions they spread (the participation ratio)."""
    moments = vectors.T @ vectors
    return {
        "embedding/mean_cosine": vectors.mean(dim=0).square().sum(),
        "embedding/dimensions": moments.trace().square() / moments.square().sum().clamp(min=1e-12),
    }
