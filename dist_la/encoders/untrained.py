"""The baseline for an encoder that was trained from nothing."""

from dist_la.encoders.encoder import Encoder


def untrained_like(encoder: Encoder) -> Encoder:
    """The same architecture with random weights, on the same device."""
    fresh = Encoder(encoder.model, encoder.image).place(encoder.mean.device)
    if fresh.backbone.starts_from_data:
        fresh.backbone.stages()[0].load_state_dict(encoder.backbone.stages()[0].state_dict())  # fixed, not learned
    return fresh
