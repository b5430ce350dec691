"""The instance term of several views: each must find its image's other views among those of the other images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from dist_la.bank.memory import Queries
from dist_la.losses.terms import Terms
from dist_la.runtime.world import World


def view_contrast(views: Sequence[Queries], temperature: float, world: World) -> list[Terms]:
    """For each view, the mean cross-entropy of a partner against all views of the other images. Every rank calls this.

    With two views that is SimCLR's loss. A rank scores only its own views. The gradients are those of the sum
    over all views, because each view is also a partner and a negative of others.
    """
    count, mine = len(views), views[0].mine
    vectors = torch.stack([view.vectors for view in views]).requires_grad_()  # [V, B, D]
    images = torch.arange(vectors.shape[1], device=vectors.device)
    with torch.enable_grad():
        own = vectors[:, mine]
        partners = torch.einsum("vbd,wbd->vbw", own, own) / temperature
        scores = torch.einsum("vbd,wcd->vbwc", own / temperature, vectors)
        negatives = scores.masked_fill((images[mine, None] == images)[:, None], -1e4).flatten(2).logsumexp(dim=2)
        others = 1 - torch.eye(count, device=vectors.device)[:, None]
        losses = (F.softplus(negatives[..., None] - partners) * others).sum(dim=2) / (count - 1)
        (gradients,) = torch.autograd.grad(losses.sum(), vectors)
    values = vectors.new_zeros(count, len(images))
    values[:, mine] = losses.detach()
    return [Terms(*pair) for pair in zip(world.reduce(values), world.reduce(gradients.contiguous()), strict=True)]
