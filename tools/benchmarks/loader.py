"""Time the loader, from shard to finished batch, against a stock webdataset and torchvision pipeline.

python -m tools.benchmarks.loader [--images FOLDER]    # full-size JPEGs, which are repeated; else two photographs

Both have the paper's augmentation, a worker for each core, and one thread in the main process. Two more lines time
dist_la alone: on the same images packed with `max_side`, and without its changes of colour. Those run on the GPU where
there is one, so the last line is the work that a GPU node's cores are left with.
"""

import io
import os
import tarfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import webdataset
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import transforms

import dist_la
from dist_la.config.data import StreamSettings
from dist_la.config.images import AugmentSettings, ImageSettings
from dist_la.config.model import ModelSettings
from dist_la.data.images.augment import augmented
from dist_la.data.images.views import RandomCrops
from dist_la.data.index import open_index
from dist_la.data.stream.cursor import Cursor
from dist_la.encoders.encoder import Encoder
from dist_la.runtime.hardware import cores_per_rank
from dist_la.runtime.world import World
from tools.benchmarks.measuring import arguments, race

IMAGE, AUGMENT = ImageSettings(), AugmentSettings()
STOCK = transforms.Compose(
    [
        transforms.RandomResizedCrop(224, scale=(0.2, 1)),
        transforms.RandomGrayscale(0.2),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.4),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(IMAGE.mean, IMAGE.std),
    ]
)


def jpeg(image):
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()


def write_shard(path, contents):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, content in enumerate(contents):
            member = tarfile.TarInfo(f"{number:07d}.jpg")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def speed(args, folder):
    if args.images:
        files = cycle([path.read_bytes() for path in sorted(args.images.iterdir())])
    else:
        files = cycle([jpeg(Image.fromarray(each).resize((500, 375))) for each in load_sample_images().images])
    (folder / "full").mkdir()
    shards, shard_size = [str(folder / f"full/{n}.tar") for n in range(args.workers)], args.batches * args.batch
    for shard in shards:
        write_shard(shard, islice(files, shard_size))
    dist_la.pack(folder / "full", folder / "packed", max_side=args.max_side, shard_size=shard_size)
    index, packed = open_index(str(folder / "full")), open_index(str(folder / "packed"))
    normalise = Encoder(ModelSettings(backbone="small"), IMAGE).to(args.device).normalise

    def ours(seed, index=index, colour=True):
        cursor = Cursor(index, args.batch, seed, StreamSettings(workers=args.workers), World(device=args.device))
        with cursor.rest_of_epoch(RandomCrops(AUGMENT, IMAGE)) as batches:
            if colour:
                batches = (augmented(each, AUGMENT, cursor.key, args.device, normalise) for each in batches)
            assert sum(len(each if colour else each.ids) for each in batches) == len(index)

    def stock(_):
        dataset = webdataset.WebDataset(shards, shardshuffle=100).shuffle(2048).decode("pil").to_tuple("jpg")
        options = {"num_workers": args.workers, "pin_memory": args.device.type == "cuda"}
        loader = torch.utils.data.DataLoader(dataset.map_tuple(STOCK), args.batch, **options)
        assert sum(len(images.to(args.device, non_blocking=True)) for (images,) in loader) == len(index)

    contenders = {
        "dist_la": ours,
        "webdataset and torchvision": stock,
        f"dist_la, packed to {args.max_side} px": partial(ours, index=packed),
        "dist_la, without colour": partial(ours, colour=False),
    }
    seconds = race(contenders, args.rounds, args.device, args.warm_up)
    for name, spent in seconds.items():
        rate, ratio = len(index) / spent, seconds["webdataset and torchvision"] / spent
        print(f"{name:36} {rate:5.0f} images/s, {rate / args.workers:.0f} per worker, {ratio:.2f} × the stock speed")


if __name__ == "__main__":
    torch.set_num_threads(1)
    sizes = {"workers": cores_per_rank(), "batch": 128, "batches": 14, "rounds": 3, "warm_up": 0}
    args = arguments(__doc__, images=None, max_side=320, **sizes)
    with TemporaryDirectory() as shards, TemporaryDirectory() as os.environ["DIST_LA_CACHE"]:
        speed(args, Path(shards))
