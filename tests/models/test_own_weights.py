"""Weights that other programs saved, as an encoder."""

import argparse
from fractions import Fraction

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from dist_la import load_encoder
from dist_la.errors import UsageError
from tests.support import run, train_words

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def under(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def other(weights):
    return {key: tensor + 1 for key, tensor in weights.items()}


@pytest.fixture(scope="module")
def network():
    return timm.create_model("test_resnet").eval()


CHECKPOINTS = {
    "plain": lambda weights: weights,
    "DDP, compiled": lambda weights: {"epoch": 3, "model": under("_orig_mod.module.", weights), "optimizer": {0: {}}},
    "MoCo": lambda weights: {
        "state_dict": under("module.encoder_k.", other(weights))
        | under("module.encoder_q.", weights | {"fc.0.weight": torch.ones(2)})
        | {"module.queue": torch.ones(2)}
    },
    "DINO": lambda weights: {
        "student": under("module.backbone.", other(weights)),
        "teacher": under("backbone.", weights) | {"head.last_layer.weight_g": torch.ones(2)},
        "args": argparse.Namespace(arch="resnet"),
    },
    "no counters": lambda weights: {key: each for key, each in weights.items() if "num_batches" not in key},
}


@pytest.mark.parametrize("wrap", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_the_backbone_is_found_in_a_training_checkpoint(network, wrap, tmp_path, caplog):
    torch.save(wrap(network.state_dict()), tmp_path / "a.pth")
    expected = network.forward_head(network.forward_features(IMAGES), pre_logits=True)
    torch.testing.assert_close(load_encoder(f"{tmp_path}/a.pth::timm:test_resnet")(IMAGES), expected)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(("name", "last"), [("resnet18", "fc"), ("mobilenet_v3_small", "classifier.3")])
def test_torchvisions_networks_give_what_their_classifier_sees(name, last, tmp_path):
    theirs = torchvision.models.get_model(name).eval()
    save_file(theirs.state_dict(), tmp_path / "a.safetensors")
    theirs.set_submodule(last, nn.Identity())
    encoder = load_encoder(f"{tmp_path}/a.safetensors::torchvision:{name}")
    expected = theirs(IMAGES)
    assert (encoder(IMAGES) - expected).norm() < 1e-4 * expected.norm()
    assert (encoder.image.size, encoder.image.resized_side) == (224, 256)


def test_a_vit_takes_another_size_than_it_was_saved_at(tmp_path):
    theirs = timm.create_model("test_vit", num_classes=0, dynamic_img_size=True).eval()
    torch.save(theirs.state_dict() | {"mask_token": torch.ones(1)}, tmp_path / "a.pt")
    encoder = load_encoder(f"{tmp_path}/a.pt::timm:test_vit", {"size": 64})
    torch.testing.assert_close(encoder(IMAGES), theirs(IMAGES))


def test_training_starts_from_them(network, data, tmp_path):
    torch.save(under("module.", network.state_dict()), tmp_path / "a.pth")
    start = f"init_from={tmp_path}/a.pth::timm:test_resnet", "model.backbone=timm:test_resnet"
    run(*train_words(data / "val", tmp_path / "run", *start, "max_steps=0", "batch_size=8", "monitor.images=0"))
    torch.testing.assert_close(load_encoder(tmp_path / "run").backbone.net.conv1[0].weight, network.conv1[0].weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {key: each for key, each in weights.items() if key != "bn1.bias"}, "1 missing: bn1.bias"),
        (lambda weights: weights | {"bn1.bias": torch.ones(7)}, r"another shape: bn1.bias \[7\] for \[32\]"),
        (lambda weights: weights | {"layer1.5.bn1.bias": torch.ones(7)}, "that it lacks: layer1.5.bn1.bias"),
        (lambda weights: weights | {"bn1.bias": weights["bn1.bias"] / 0}, "not finite: bn1.bias"),
        (lambda weights: {"model": weights, "rate": Fraction(1, 2)}, r"Python object \(fractions.Fraction\)"),
        (lambda weights: [1, 2], "holds no weights"),
    ],
)
def test_what_does_not_fit_is_named(network, change, message, tmp_path):
    torch.save(change(dict(network.state_dict())), tmp_path / "a.pth")
    with pytest.raises(UsageError, match=message):
        load_encoder(f"{tmp_path}/a.pth::timm:test_resnet")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.pth", "name the network: FILE::torchvision"),
        ("a.pth::resnet18", "say whose network"),
        ("b.pth::timm:test_resnet", "no file"),
        ("a.pth::torchvision:resnet19", "Some that can: resnet"),
        ("a.pth::timm:test_resnet", "not a file of weights"),
    ],
)
def test_a_wrong_name_says_what_is_needed(name, message, tmp_path):
    (tmp_path / "a.pth").write_text("<html>an error page</html>")
    with pytest.raises(UsageError, match=message):
        load_encoder(tmp_path / name)
