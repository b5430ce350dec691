"""The parts of an encoder that are set from a sample of the images, not by descent. Every rank makes each call."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_la.data.index import Index
from dist_la.data.plan import cheap_sample
from dist_la.data.views import CentreCrop
from dist_la.encoders.extractor import Extractor
from dist_la.models.whitening import FeatureWhitening

_STEM_IMAGES, _FEATURE_IMAGES = 512, 4096


def start_stem(extractor: Extractor, index: Index) -> None:
    encoder, world = extractor.encoder, extractor.world
    if encoder.backbone.starts_from_data:
        crops = extractor.crops(index, CentreCrop(encoder.image), cheap_sample(index, _STEM_IMAGES))
        images = torch.cat([images[0][ids >= 0] for images, ids in crops])
        encoder.backbone.calibrate(world.concatenate(images)[0])
        world.synchronise(encoder.buffers())


@torch.no_grad()
def start_head(extractor: Extractor, index: Index) -> None:
    """Point a new linear head along the features' principal directions, half whitened.

    The first neighbours are then those of the pretrained features, and no gradient comes from a random head's noise.
    """
    if not isinstance(head := extractor.encoder.head, nn.Linear):
        return
    features = _features(extractor, index).double()
    mean = features.mean(dim=0)
    _, spreads, directions = torch.linalg.svd(features - mean, full_matrices=False)
    if count := int((spreads[: head.out_features] > 1e-4 * spreads[0]).sum()):  # else all the images are alike
        weight = directions[:count] * (spreads[:count] / spreads[:count].square().mean().sqrt())[:, None] ** -0.5
        head.weight.copy_(F.pad(weight, (0, 0, 0, head.out_features - count)))
        head.bias.copy_(-head.weight.double() @ mean)
    extractor.world.synchronise(head.parameters())


def fit_whitening(extractor: Extractor, index: Index) -> None:
    """Training does not pass through it, so when and how often this is called changes no step."""
    if isinstance(whitening := extractor.encoder.whitening, FeatureWhitening):
        extractor.world.synchronise(extractor.encoder.buffers())
        whitening.fit(_features(extractor, index))


def _features(extractor: Extractor, index: Index) -> Tensor:
    ids = cheap_sample(index, _FEATURE_IMAGES)
    return extractor.backbone_features(index, CentreCrop(extractor.encoder.image), ids)[0]
