import numpy as np
import pytest
from PIL import Image

from dist_la.config.images import ImageSettings
from dist_la.data.digests import NO_DIGEST, digest_of
from dist_la.measures.copies import Evidence, chains, originals
from dist_la.measures.sketches import SKETCH_BYTES, sketch_of
from tests.support import encoded, picture


def unseen(vectors=None, digests=None):
    """Images whose pictures are not known."""
    digests = np.full(len(vectors), NO_DIGEST, np.uint64) if digests is None else np.array(digests, np.uint64)
    return Evidence(digests, np.zeros((len(digests), SKETCH_BYTES), np.uint8), vectors)


def sketched(*files):
    """Images whose files are gone."""
    digests = np.array([digest_of(file) for file in files], np.uint64)
    return Evidence(digests, np.stack([sketch_of(file, ImageSettings()) for file in files]))


def test_missing_files_are_not_copies_of_each_other():
    one, other = chains(*[unseen(digests=[NO_DIGEST, NO_DIGEST, 2**63 + 5])] * 2)
    assert len({*one, *other}) == 5 and one[2] == other[2]


@pytest.mark.parametrize("width", [8, 300])
def test_without_pictures_equal_features_are_one_image(width):
    random = np.random.default_rng(0)
    vectors = random.normal(5, 1, (500, width)).astype(np.float32)
    vectors[1] = vectors[0] + 0.05  # alike, but another image
    rows = np.concatenate([np.arange(500), np.arange(100), np.zeros(200, int)])
    images = unseen(vectors[rows] * random.normal(1, 1e-6, (len(rows), width)).astype(np.float32))
    (chain,), kept = chains(images), originals(images)
    assert (chain == chain[rows]).all() and len(set(chain)) >= 490
    assert (rows[kept] == rows).all() and (kept[501:600] == rows[501:600]).all()


def test_without_pictures_features_that_stand_out_share_a_chain_but_both_stay():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(300, 64))
    first, second = unseen(vectors), unseen(vectors[:50] + random.normal(0, 0.2, (50, 64)))
    one, other = chains(first, second)
    assert len(set(one)) == 300 and (one[:50] == other).all()
    assert originals(first, second).tolist() == list(range(350))


def test_likeness_chains_for_an_accuracy_and_not_for_removal():
    start, end = (picture(seed, size=(8, 6), noise=50).resize((160, 128), Image.Resampling.BICUBIC) for seed in (0, 1))
    fade = sketched(*(encoded(Image.blend(start, end, step / 100), "BMP") for step in range(101)))
    assert len(set(chains(fade)[0])) == 1
    kept = originals(fade)
    assert (kept[kept] == kept).all() and np.abs(kept - np.arange(101)).max() <= 8 and len(set(kept)) < 60


def test_an_earlier_set_keeps_all_its_images_even_if_they_are_worse():
    large = picture(0, size=(8, 6), noise=50).resize((320, 256), Image.Resampling.BICUBIC)
    known = sketched(encoded(large.reduce(2)), encoded(large.reduce(2), "PNG"))
    assert originals(known, sketched(encoded(large, "BMP"), encoded(picture(1)))).tolist() == [0, 1, 1, 3]
