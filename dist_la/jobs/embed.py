"""`dist-la embed`: the features of a source, in its order, written as they come."""

import logging
from contextlib import nullcontext

from dist_la.config import Location
from dist_la.data.index import open_index
from dist_la.encoders.encoder import load_shared
from dist_la.encoders.extractor import EncoderJobSettings, Extractor, SourceSettings
from dist_la.encoders.stored_features import store_features
from dist_la.runtime.launch import join
from dist_la.storage import files

log = logging.getLogger(__name__)


class EmbedSettings(EncoderJobSettings):
    out: Location
    """The folder for features.npy, items.csv and features.json."""
    layer: str = "pooled"
    """pooled, embedding, or a feature map (conv1, ...), which is averaged."""
    data: SourceSettings


def embed(settings: EmbedSettings) -> None:
    with join(settings) as world:
        encoder, _ = load_shared(settings.encoder, settings.image.model_dump(exclude_none=True), world)
        encoder.check_layers([settings.layer])
        index = open_index(settings.data.source, world)
        extractor = Extractor(encoder, world, settings.data, settings.precision, settings.batch_size)
        with files.locked(settings.out) if world.is_main else nullcontext():
            store_features(extractor, index, settings.layer, settings.out)
        log.info("the features of %s are in %s", index.source, settings.out)
