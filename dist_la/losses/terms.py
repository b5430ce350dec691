"""Hand a loss that was computed without autograd to autograd."""

from dataclasses import dataclass

from torch import Tensor

from dist_la.bank.memory import Queries


@dataclass(frozen=True)
class Terms:
    """The loss of each gathered query and its exact gradient, the same on all ranks."""

    values: Tensor  # [B]
    gradients: Tensor  # [B, D]

    def attach(self, embeddings: Tensor, queries: Queries, divisor: Tensor | float) -> Tensor:
        """The weighted sum over this rank's `embeddings` [b, D], divided by `divisor`, ready for `backward`."""
        own = embeddings.index_select(0, queries.places.to(embeddings.device)).to(self.gradients)
        slope = ((own - own.detach()) * self.gradients[queries.mine]).sum(dim=1)  # zero, with the right gradient
        return ((self.values[queries.mine] + slope) * queries.weights[queries.mine]).sum() / divisor


def share_of_batch(queries: Queries, num_ranks: int) -> Tensor:
    """The divisor that makes DDP's average over the ranks the mean over all real images."""
    return queries.weights.sum().clamp(min=1e-12) / num_ranks
