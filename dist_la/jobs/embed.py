"""`dist-la embed`: write the features of a source to a folder, in the source's order."""

import logging
import os
from contextlib import nullcontext

from dist_la.config.commands import EmbedSettings
from dist_la.config.locations import for_storage, split_list
from dist_la.data.index import Index, open_index
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.loading import absolute_name
from dist_la.errors import UsageError
from dist_la.runtime.context import Context
from dist_la.storage.locks import locked
from dist_la.stored.feature_folder import StoredFeatures, store_features
from dist_la.stored.given_data import encoder_for

log = logging.getLogger(__name__)


def check(settings: EmbedSettings, context: Context) -> tuple[Extractor, Index]:
    world = context.world
    if os.path.realpath(split_list(settings.data.source)[1]) == os.path.realpath(settings.out):
        # Other commands would from then on take the folder for its features, and miss every later change to its images.
        raise UsageError(
            f"out={settings.out} is the folder of the images. Use another, such as {settings.out}-features"
        )
    encoder, _ = encoder_for(settings, [], world)
    encoder.check_layers([settings.layer])
    index = open_index(settings.data.source, world, settings.data)
    return Extractor(encoder, world, settings.data, settings.precision, settings.batch_size), index


def run(settings: EmbedSettings, context: Context) -> StoredFeatures:
    extractor, index = check(settings, context)
    named = {"encoder": absolute_name(settings.encoder), "source": for_storage(settings.data.source)}
    with locked(settings.out) if context.world.is_main else nullcontext():
        store_features(extractor, index, settings.layer, settings.out, named)
    log.info("the features of %s are in %s", index.source, settings.out)
    return StoredFeatures.open(str(settings.out))
