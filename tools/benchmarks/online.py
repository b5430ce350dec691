"""Time a step of Supervised Contrastive Replay against a plain fp32 loop: python -m tools.benchmarks.online

Both have the same network, 10 new and 100 replayed images, and a view of its own for each. The plain loop
runs in a process of its own, because our jobs tune the allocator.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import transforms
from torchvision.models.resnet import BasicBlock

from dist_la import OnlineLearner
from dist_la.losses.supervised import supervised_contrast
from tools.benchmarks.measuring import arguments, race

VIEW = transforms.Compose(
    [
        transforms.RandomResizedCrop(32, scale=(0.2, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
        transforms.RandomGrayscale(0.2),
    ]
)


def plain_network():
    layers, inputs = [nn.Conv2d(3, 20, 3, padding=1, bias=False), nn.BatchNorm2d(20), nn.ReLU(inplace=True)], 20
    for width in (20, 40, 80, 160):
        shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        layers += [BasicBlock(inputs, width, *((2, shortcut) if width > 20 else ())), BasicBlock(width, width)]
        inputs = width
    head = nn.Linear(160, 160), nn.ReLU(), nn.Linear(160, 128)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


def exemplars():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (1000, 32, 32, 3), generator=generator).byte(), torch.randint(
        100, (1000,), generator=generator
    )


@cache
def plain_loop(device):
    network = plain_network().to(device)
    return network, torch.optim.SGD(network.parameters(), 0.1), *exemplars()


def plain_step(device, augment):
    network, optimizer, pixels, labels = plain_loop(device)
    chosen = torch.randperm(1000)[:110]
    images = pixels[chosen].to(device).permute(0, 3, 1, 2).contiguous() / 255
    views = torch.stack([VIEW(image) for image in images]) if augment else images
    embeddings = F.normalize(torch.cat([network(images), network(views)]))
    optimizer.zero_grad()
    (loss := supervised_contrast(embeddings, labels[chosen].repeat(2).to(device), 0.1)).backward()
    optimizer.step()
    return loss.item()


def main():
    args = arguments(__doc__, rounds=11, compile=False)
    pixels, labels = exemplars()

    def ours(**settings):
        learner = OnlineLearner(method="scr", device=args.device.type, **settings)
        assert [each.shape for each in learner.encoder.parameters()] == [p.shape for p in plain_network().parameters()]
        learner.buffer.offer(pixels, learner._encode(labels.tolist()))
        return lambda number: learner.observe(pixels[10 * number :][:10], labels[10 * number :][:10])

    with ProcessPoolExecutor(1, torch.multiprocessing.get_context("spawn")) as apart:
        contenders = {
            "dist_la": ours(),
            "plain": lambda _: apart.submit(plain_step, args.device, True).result(),
            "plain, with our allocator settings": lambda _: plain_step(args.device, True),
            "and with no augmentation either": lambda _: plain_step(args.device, False),
        }
        race(contenders | ({"dist_la, compiled": ours(compile=True)} if args.compile else {}), args.rounds, args.device)


if __name__ == "__main__":
    main()
