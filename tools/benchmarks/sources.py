"""Time an epoch over a remote source, against stock webdataset and `datasets`' streaming, and count its traffic.

python -m tools.benchmarks.sources [--images FOLDER]   # its JPEGs, repeated; else two photographs at ImageNet's size

A server in another process adds `--latency` to each request and each new connection. An epoch ends in batches
with the paper's augmentation, made by a worker for each core.
"""

import logging
import multiprocessing
import os
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import webdataset
from PIL import Image
from sklearn.datasets import load_sample_images

import dist_la
from dist_la.config.data import StreamSettings
from dist_la.config.model import ModelSettings
from dist_la.data.images.augment import augmented
from dist_la.data.images.views import RandomCrops
from dist_la.data.index import open_index
from dist_la.data.stream.cursor import Cursor
from dist_la.encoders.encoder import Encoder
from dist_la.runtime.hardware import cores_per_rank
from dist_la.runtime.world import World
from tools.benchmarks.loader import AUGMENT, IMAGE, STOCK, jpeg
from tools.benchmarks.measuring import arguments, spread, timed
from tools.loopback import FileServer, write_parquet


def jpegs(args):
    if args.images:
        contents = [path.read_bytes() for path in sorted(args.images.iterdir())]
    else:
        contents = [jpeg(Image.fromarray(each).resize((500, 375))) for each in load_sample_images().images]
    return list(islice(cycle(contents), args.workers * args.shards * 1250))


def write_sets(args, folder):
    """The same images as packed shards and as Parquet, with `--shards` files of each for every worker."""
    rows = [(content, f"{number}.jpg", f"class {number % 10}") for number, content in enumerate(jpegs(args))]
    write_parquet(folder / "parquet", rows, 1250, 100)  # `datasets` gives row groups of images 100 rows
    dist_la.pack(folder / "parquet", folder / "shards")
    return len(rows)


@contextmanager
def remote(folder, latency):
    """Yield the server's URL, and a function that gives its requests and bytes since the last call."""

    def serve(pipe):
        with FileServer(folder) as server:
            server.latency = latency
            pipe.send(server.url)
            while pipe.recv():
                pipe.send((len(server.requests), sum(server.sent)))
                server.reset()

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=serve, args=[theirs], daemon=True)
    process.start()
    yield ours.recv(), lambda: ours.send(True) or ours.recv()
    ours.send(False)
    process.join()


def contenders(args, folder, url):
    """For each format, the functions that make one epoch and return its number of images. Ours comes first."""
    import datasets

    normalise = Encoder(ModelSettings(backbone="small"), IMAGE).to(args.device).normalise

    def ours(index):
        def epoch(seed):
            cursor = Cursor(index, args.batch, seed, StreamSettings(workers=args.workers), World(device=args.device))
            with cursor.rest_of_epoch(RandomCrops(AUGMENT, IMAGE)) as batches:
                made = ((each, augmented(each, AUGMENT, cursor.key, args.device, normalise)) for each in batches)
                return sum(int(batch.weights.sum()) for batch, _ in made)

        return epoch

    def count(dataset, column):
        loader = torch.utils.data.DataLoader(dataset, args.batch, num_workers=args.workers)
        return sum(len(batch[column].to(args.device)) for batch in loader)

    def urls(pattern):
        return [f"{url}/{path.relative_to(folder)}" for path in sorted(folder.glob(pattern))]

    shards = webdataset.WebDataset(urls("shards/*.tar"), shardshuffle=100).shuffle(2048).decode("pil")
    rows = datasets.load_dataset("parquet", data_files=urls("parquet/*"), split="train", streaming=True)
    rows = rows.shuffle(buffer_size=2048).map(lambda row: {"image": STOCK(row["image"].convert("RGB"))})
    return {
        "shards": {
            "dist_la": ours(open_index(f"{url}/shards/")),
            "webdataset": lambda _: count(shards.to_tuple("jpg").map_tuple(STOCK), 0),
        },
        "parquet": {"dist_la": ours(open_index(f"{url}/parquet/")), "datasets": lambda _: count(rows, "image")},
    }


def main(args, folder):
    with remote(folder, args.latency) as (url, traffic):
        # Before `datasets` is imported, so that it talks to no other server.
        os.environ.update(HF_ENDPOINT=f"{url}/hub", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")
        total = write_sets(args, folder)
        for kind, epochs in contenders(args, folder, url).items():
            size = sum(path.stat().st_size for path in (folder / kind).iterdir())
            rates, costs = {name: [] for name in epochs}, {}
            for number in range(args.rounds):
                for name, epoch in epochs.items():
                    traffic()
                    seconds, images = timed(lambda epoch=epoch, number=number: epoch(number), args.device)
                    assert images == total, (name, images)
                    rates[name].append(total / seconds)
                    costs[name] = traffic()
            print(f"{kind}: {total} images, {size / 1e6:.0f} MB")
            for name, (requests, sent) in costs.items():
                cost = f"{requests} requests (one per {total / requests:.0f} images), {sent / size:.2f} × the bytes"
                print(f"  {name:12} {spread(rates[name], '.0f')} images/s, {cost}")
            print(f"  speed ratio  {spread([own / peer for own, peer in zip(*rates.values(), strict=True)], '.2f')}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("dist_la").setLevel(logging.ERROR)
    sizes = {"workers": cores_per_rank(), "shards": 1, "batch": 125, "rounds": 2, "latency": 0.03}
    args = arguments(__doc__, images=None, **sizes)
    with TemporaryDirectory() as sets, TemporaryDirectory() as cache:
        os.environ.update(DIST_LA_CACHE=cache, HF_HOME=cache, no_proxy="127.0.0.1")
        main(args, Path(sets))
