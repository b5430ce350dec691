"""Time a step of Supervised Contrastive Replay against a plain fp32 loop: python -m tools.benchmark_online

Both have the same network, 10 new and 100 replayed images, and a view of its own for each.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import transforms
from torchvision.models.resnet import BasicBlock

from dist_la import OnlineLearner
from dist_la.losses.supervised import supervised_contrast
from tools.measuring import arguments, race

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


def main():
    args = arguments(__doc__, rounds=9, compile=False)
    pixels, labels = torch.randint(256, (1000, 32, 32, 3)).byte(), torch.randint(100, (1000,))
    network = plain_network().to(args.device)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)

    def plain(augment):
        chosen = torch.randperm(1000)[:110]
        images = pixels[chosen].to(args.device).permute(0, 3, 1, 2).contiguous() / 255
        views = torch.stack([VIEW(image) for image in images]) if augment else images
        embeddings = F.normalize(torch.cat([network(images), network(views)]))
        optimizer.zero_grad()
        supervised_contrast(embeddings, labels[chosen].repeat(2).to(args.device), 0.1).backward()
        optimizer.step()

    def ours(**settings):
        learner = OnlineLearner(device=args.device.type, **settings)
        assert [each.shape for each in learner.encoder.parameters()] == [each.shape for each in network.parameters()]
        learner.buffer.offer(pixels, learner._encode(labels.tolist()))
        return lambda number: learner.observe(pixels[10 * number :][:10], labels[10 * number :][:10])

    contenders = {
        "dist_la": ours(),
        "plain": lambda _: plain(True),
        "plain, with no augmentation": lambda _: plain(False),
    }
    race(contenders | ({"dist_la, compiled": ours(compile=True)} if args.compile else {}), args.rounds, args.device)


if __name__ == "__main__":
    main()
