"""Accumulation, clipping, recomputed activations, further views and a ViT: each as a plain version, and resumed."""

import copy
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torchvision.transforms import v2

import dist_la
from dist_la.config.arguments import parse
from dist_la.encoders.encoder import Encoder
from dist_la.errors import UsageError
from dist_la.jobs.train import loop
from dist_la.jobs.train.embedder import Embedder
from tests.support import assert_same_checkpoint, run, run_on_ranks, train_keywords, train_words

VIT = ["model.backbone=timm:test_vit", "image.size=32", "augment.size=32"]
ALL_AT_ONCE = [
    *("micro_batches=2", "recompute=true", "optimizer.max_gradient_norm=0.1", "epochs=2", "monitor.images=0"),
    *("augment.quarter_turns=true", "augment.vertical_flip=0.5", "augment.blur=0.5", "augment.solarise=0.2"),
]


def stored_numbers(work):
    """How many numbers autograd keeps for the backward pass of `work()`, and its result."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.numel()) or kept, lambda kept: kept):
        result = work()
    return sum(sizes), result


@pytest.mark.parametrize("network", [["image.size=32"], VIT])
@pytest.mark.parametrize(("parts", "recompute"), [(3, False), (1, True), (3, True)])
def test_the_gradient_and_batchnorm_are_those_of_plain_accumulation_in_less_memory(network, parts, recompute):
    settings = parse(train_words("x", "y", *network, f"micro_batches={parts}", f"recompute={recompute}"))[1]
    torch.manual_seed(0)
    plain = Encoder(settings.model, settings.image).train()
    ours, images, gradient = Embedder(copy.deepcopy(plain), settings), torch.randn(48, 3, 32, 32), torch.randn(48, 16)
    kept_plainly, embedded = stored_numbers(lambda: [plain.embed(part) for part in images.tensor_split(parts)])
    for part, its_gradient in zip(embedded, gradient.tensor_split(parts), strict=True):
        part.backward(its_gradient)
    kept, embeddings = stored_numbers(lambda: ours(images))
    with ours.keeping_statistics():
        embeddings.backward(gradient)

    assert kept < 0.5 * kept_plainly
    for own, theirs in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (own.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-5
    for own, theirs in zip(ours.buffers(), plain.buffers(), strict=True):
        if own.is_floating_point():
            torch.testing.assert_close(own, theirs)


def test_a_clipped_step_is_the_plain_step_shortened(data, tmp_path):
    def step(name, *changes):
        plain_sgd = ["max_steps=1", "optimizer.lr=1", "optimizer.weight_decay=0", "schedule.ramp_epochs=0"]
        run(*train_words(data / "shards", tmp_path / name, *plain_sgd, "monitor.images=0", *changes))
        before, after = (load_file(path) for path in sorted((tmp_path / name).glob("checkpoints/*/model.*")))
        return torch.cat([(after[key] - before[key]).flatten() for key in after if key.endswith(("weight", "bias"))])

    plain, clipped = step("plain"), step("clipped", "optimizer.max_gradient_norm=0.05")
    assert plain.norm() > 0.1
    torch.testing.assert_close(clipped, plain * 0.05 / plain.norm(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("recipe", "network"), [("cifar10-paper", []), ("imagenet-vit-small", VIT)])
def test_a_run_with_all_of_them_resumes_exactly(data, tmp_path, recipe, network):
    for name, limit in [("whole", "null"), ("broken", 7), ("broken", "null")]:
        run(*train_words(data / "shards", tmp_path / name, *network, *ALL_AT_ONCE, f"max_steps={limit}", recipe=recipe))
    assert_same_checkpoint(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_on_two_ranks_micro_batches_and_recomputing_change_no_step(data, tmp_path):
    network = [*VIT, "model.head=linear", "precision=fp32", "max_steps=7", "monitor.images=0", "optimizer.lr=0.01"]
    for name, changes in {"plain": [], "lean": ["micro_batches=3", "recompute=true"]}.items():
        run_on_ranks(2, *train_words(data / "shards", tmp_path / name, *network, "batch_size=48", *changes))
    plain, lean = (load_file(tmp_path / name / "export/model.safetensors") for name in ("plain", "lean"))
    torch.testing.assert_close(lean, plain, rtol=0, atol=1e-4)


def test_more_micro_batches_than_batchnorm_can_bear_are_refused(data, tmp_path):
    with pytest.raises(UsageError, match="try 3 or fewer"):
        run(*train_words(data / "shards", tmp_path, "micro_batches=4"))


def test_own_views_reach_the_network_as_they_were_made(data, tmp_path, monkeypatch):
    seen, plain = [], loop.Embedder.forward
    monkeypatch.setattr(loop.Embedder, "forward", lambda self, images: seen.append(images) or plain(self, images))
    view = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    trained = dist_la.train("cifar10-paper", lambda _: view, max_steps=1, **train_keywords(data / "shards", tmp_path))
    wanted = dist_la.load_encoder(trained).normalise(torch.from_numpy(view).permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(seen[0], wanted.expand(25, -1, -1, -1))


@pytest.mark.parametrize("workers", [0, 1])
def test_own_views_resume_exactly_whichever_generator_they_draw_from(data, tmp_path, workers):
    crop = v2.RandomResizedCrop(20)

    def views(picture):
        return crop(picture).rotate(20 * random.random() + 20 * np.random.rand())

    def train(name, function=views, **more):
        given = train_keywords({"train": data / "shards", "workers": workers}, tmp_path / name)
        dist_la.train("cifar10-paper", function, **given | {"epochs": 2, "monitor": {"images": 0}}, **more)

    train("whole")
    train("broken", max_steps=7)
    with pytest.raises(UsageError, match="own_views was True"):
        train("broken", None)
    with pytest.raises(UsageError, match="views=function"):
        run("train", tmp_path / "broken/config.yaml")
    train("broken")
    assert_same_checkpoint(tmp_path / "whole", tmp_path / "broken")
