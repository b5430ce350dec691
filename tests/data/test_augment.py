import numpy as np
import pytest
import torch

from dist_la.config.images import AugmentSettings, ImageSettings
from dist_la.data.images.augment import crop, random_views
from dist_la.data.images.colour import to_float
from dist_la.data.images.views import BOX_DRAWS, RandomCrops, random_box
from tests.support import picture


@pytest.mark.parametrize("size", [8, 20, 40])
def test_crops_on_the_device_are_pillows(size, device):
    image, settings = picture(0, size=(32, 24), noise=50), AugmentSettings(size=size)
    draws = np.random.default_rng(0).random((30, BOX_DRAWS)).tolist()
    plain = to_float(torch.tensor(np.array(RandomCrops(settings, ImageSettings())(image, draws))), device)
    boxes = torch.tensor([random_box(32, 24, settings, each) for each in draws], dtype=torch.float32, device=device)
    ours = crop(to_float(torch.tensor(np.array([image] * 30)), device), boxes, size)
    torch.testing.assert_close(ours, plain, rtol=0, atol=1.1 / 255)


def test_each_image_gets_a_view_of_its_own_which_the_key_decides():
    images = to_float(torch.tensor(np.array([picture(0, size=(16, 16))] * 8)), "cpu")
    first, again, other = (random_views(images, AugmentSettings(), key) for key in [(0, 1), (0, 1), (0, 2)])
    assert torch.equal(first, again) and len(torch.cat([first, other]).unique(dim=0)) == 16
