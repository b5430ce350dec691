"""The instance term of two views: each must find the other among all the views of the step."""

import torch

from dist_la.bank.memory import Queries
from dist_la.losses.terms import Terms
from dist_la.runtime.world import World


@torch.no_grad()
def view_contrast(first: Queries, second: Queries, temperature: float, world: World) -> tuple[Terms, Terms]:
    """The cross-entropy of each view's partner among the 2B - 1 other views. Every rank calls this.

    A rank scores only its own views. The gradients are those of the sum over all views, because
    each view is also a negative of the others.
    """
    size = len(first.vectors)
    views = torch.cat([first.vectors, second.vectors])
    own = torch.arange(2 * size, device=views.device).view(2, size)[:, first.mine].flatten()
    line, partner = torch.arange(len(own), device=views.device), (own + size) % max(1, 2 * size)

    scores = views[own] @ views.T / temperature
    scores[line, own] = -torch.inf
    log_chance = scores.log_softmax(dim=1)
    slope = log_chance.exp()
    slope[line, partner] -= 1
    gradients = (slope.T @ views[own]).index_add_(0, own, slope @ views) / temperature
    values = views.new_zeros(2 * size).index_add_(0, own, -log_chance[line, partner])
    world.reduce(values)
    world.reduce(gradients)
    return Terms(values[:size], gradients[:size]), Terms(values[size:], gradients[size:])
