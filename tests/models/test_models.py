"""Every backbone, and its export against the library that is to load it."""

import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn
from torch._subclasses import FakeTensorMode

from dist_la import load_encoder
from dist_la.data.views import ImageSettings
from dist_la.encoders.encoder import Encoder
from dist_la.errors import UsageError
from dist_la.models.build import ModelSettings
from tests.support import picture, run, train_words


def make_encoder(backbone, size=64):
    """With BatchNorm statistics that a wrong export could not pass on."""
    torch.manual_seed(0)
    encoder = Encoder(ModelSettings(backbone=backbone), ImageSettings(size=size)).eval()
    for module in encoder.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                nn.init.uniform_(tensor, 0.7, 1.2)
            for tensor in (module.bias, module.running_mean):
                nn.init.normal_(tensor, 0, 0.1)
    return encoder


@pytest.mark.parametrize(
    ("backbone", "library", "name"),
    [
        ("resnet18", "torchvision", "resnet18"),
        ("resnet50", "timm", "resnet50"),
        ("resnet18-preact", "timm", "resnetv2_18"),
        ("resnet50-preact", "timm", "resnetv2_50"),
        ("alexnet", "torchvision", "alexnet"),
        ("timm:resnet18", "torchvision", "resnet18"),
        ("timm:convnext_atto", "timm", "convnext_atto"),
        ("timm:test_vit", "timm", "test_vit"),
        pytest.param("vgg16", "torchvision", "vgg16", marks=pytest.mark.slow),
        pytest.param("vgg16", "timm", "vgg16", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_an_export_gives_the_same_features_in_its_library_and_here(tmp_path, backbone, library, name):
    size = {"vgg16": 224, "timm:test_vit": 160}.get(backbone, 64)
    encoder, out = make_encoder(backbone, size), tmp_path / "backbone.safetensors"
    encoder.save(tmp_path / "model.safetensors")
    run("export", tmp_path, f"format={library}", f"out={out}")
    if library == "timm":
        theirs = timm.create_model(name, num_classes=0)
    elif (theirs := torchvision.models.get_model(name)) and hasattr(theirs, "fc"):
        theirs.fc = nn.Identity()
    else:
        theirs.classifier[-1] = nn.Identity()
    theirs.load_state_dict(load_file(out), strict=True)
    images = encoder.transform(picture(0, size=(90, 70), noise=80))[None]
    expected = encoder(images)
    assert expected.shape == (1, encoder.backbone.num_features) and expected.std() > 0
    for model in (theirs.eval(), load_encoder(out)):
        torch.testing.assert_close(model(images), expected, rtol=1e-3, atol=1e-4 * expected.abs().max())

    layers = [*encoder.backbone.map_names(), "pooled"]
    outputs = encoder.outputs(images, layers)
    assert all(outputs[layer].ndim == 4 for layer in layers[:-1]) and ("timm:" in backbone or len(layers) == 6)
    torch.testing.assert_close(outputs["pooled"], expected)


def test_a_network_that_the_library_lacks_is_refused(finished_run, tmp_path):
    with pytest.raises(UsageError, match="no network like small"):
        run("export", finished_run, "format=torchvision", f"out={tmp_path}/x.safetensors")


@pytest.mark.parametrize("name", ["timm:resnet-18", "timm:hf-hub:someone/model", "timm:resnet18.nonsense"])
def test_an_unknown_timm_name_fetches_nothing(name):
    with pytest.raises(UsageError, match="timm has no"):
        load_encoder(name)


@pytest.mark.parametrize("backbone", ["timm:test_vit", "timm:test_convnext", "resnet18-32px"])
def test_other_backbones_pre_train(data, tmp_path, backbone):
    changes = [f"model.backbone={backbone}", "image.size=32", "augment.size=32", "ir_epochs=0", "monitor.images=0"]
    prints = []
    for steps in (0, 1):
        run(*train_words(data / "shards", tmp_path, *changes, f"max_steps={steps}"))
        prints.append(load_encoder(tmp_path).fingerprint())
    assert prints[0] != prints[1]


def test_the_whitened_stem_decorrelates_patches():
    encoder = Encoder(ModelSettings(backbone="small-whitened"), ImageSettings())
    images = torch.randn(64, 3, 16, 16) + 3 * torch.randn(64, 1, 1, 1)
    encoder.backbone.calibrate(images)
    patches = nn.functional.conv2d(images, encoder.backbone.stem.filters[:12]).transpose(0, 1).flatten(1)
    torch.testing.assert_close(patches @ patches.T / patches.shape[1], torch.eye(12), rtol=0, atol=0.01)


@pytest.mark.parametrize("backbone", ["small-whitened", "resnet18-preact"])
def test_the_forward_pass_stays_on_a_fake_gpu(backbone):
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        encoder = Encoder(ModelSettings(backbone=backbone), ImageSettings())
        assert encoder.embed(encoder.normalise(torch.empty(2, 3, 32, 32))).is_cuda


@pytest.mark.parametrize("backbone", ["resnet18-preact", "timm:test_efficientnet"])
def test_synchronised_batchnorm_keeps_the_function(backbone):
    encoder, images = make_encoder(backbone), torch.randn(1, 3, 64, 64)
    before = encoder(images)
    encoder.backbone.synchronise_batchnorm()
    assert any(isinstance(module, nn.SyncBatchNorm) for module in encoder.modules())
    torch.testing.assert_close(encoder.eval()(images), before)
