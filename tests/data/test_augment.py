import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF

from dist_la.config.images import AugmentSettings, ImageSettings
from dist_la.data.images.augment import blended, crop, random_views
from dist_la.data.images.colour import to_float
from dist_la.data.images.effects import EFFECT_DRAWS, with_effects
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


@pytest.mark.parametrize("side", [16, 96])
def test_turns_flips_blur_and_solarisation_are_torchvisions(side, device):
    images = torch.rand(40, 3, side, side, generator=torch.Generator().manual_seed(0))
    draws = np.random.default_rng(0).random((40, EFFECT_DRAWS))
    settings = AugmentSettings(quarter_turns=True, vertical_flip=0.5, blur=0.6, solarise=0.3)
    for ours, plain, draw in zip(with_effects(images.to(device), draws, settings), images, draws, strict=True):
        turn, flip, blur, strength, solarise = draw
        plain = plain.rot90(int(4 * turn), (1, 2))
        plain = TF.vertical_flip(plain) if flip < 0.5 else plain
        if blur < 0.6:
            plain = TF.gaussian_blur(plain, 2 * max(1, side // 20) + 1, float((0.1 + 1.9 * strength) * side / 224))
        plain = TF.solarize(plain, 0.5) if solarise < 0.3 else plain
        torch.testing.assert_close(ours.cpu(), plain, rtol=0, atol=1e-5)


def test_a_blended_view_gets_a_share_of_another_image_that_its_id_decides(device):
    ids, images = torch.arange(50), (torch.arange(100.0, device=device) % 50).view(-1, 1, 1, 1).expand(-1, 3, 2, 2)
    shares = ((blended(images, ids, 0.4, (0,)) - images) / (images.roll(1, 0) - images))[:, 0, 0, 0].view(2, 50)
    assert 0 <= shares.min() < 0.05 and 0.35 < shares.max() < 0.401 and not shares[0].allclose(shares[1])
    part = images.view(2, 50, 3, 2, 2)[:, 10:20].flatten(0, 1)
    again = ((blended(part, ids[10:20], 0.4, (0,)) - part) / (part.roll(1, 0) - part))[:, 0, 0, 0].view(2, 10)
    torch.testing.assert_close(again, shares[:, 10:20])
