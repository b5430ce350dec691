"""A further round of `suggest`, and the search of `duplicates`, each beside what one would write with the libraries.

    python -m tools.benchmarks.exploring --images 100000 --rows 200000

The images are small synthetic ones and the network is tiny, since neither command embeds anything here. The rows are
synthetic too: tight groups inside broad ones, in a space of few directions, with a near copy for one in a hundred.
"""

import logging
import os
import tempfile
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import torch
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

import dist_la
from dist_la.config.images import ImageSettings
from dist_la.config.model import ModelSettings
from dist_la.encoders.encoder import Encoder
from dist_la.features.nearest import UnitRows, nearest_of_all
from tools.benchmarks.measuring import arguments, timed

WIDTH, PEER_QUERIES = 512, 2000


def write_images(folder, count):
    random = np.random.default_rng(0)
    kinds = random.integers(40, 216, (10, 8, 8, 3))
    for number in range(count):
        (path := folder / f"{number // 1000:03d}/{number}.ppm").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((kinds[number % 10] + random.integers(-40, 40, (8, 8, 3))).astype(np.uint8)).save(path)


def further_round(count, folder, device):
    write_images(tiles := folder / "tiles", count)
    model = ModelSettings(backbone="small", widths=(8, WIDTH), head="none")
    Encoder(model, ImageSettings(size=8, crop_fraction=1)).save(encoder := folder / "encoder.safetensors")
    vectors = dist_la.embed(encoder, data=tiles, out=folder / "vectors")
    seconds, first = timed(lambda: dist_la.suggest(encoder, data=tiles, count=30, out=folder / "1"), device)
    print(f"suggest from an encoder, {count:,} images embedded before: {seconds:.1f} s")
    first.labels.write_text("".join(f"{row['key']},kind {row['key'][-5]}\n" for row in first))
    sorter = dist_la.Classifier.fit(encoder, data=f"{first.labels}::{tiles}", out=folder / "sorter")
    for name, data in (("images", tiles), ("folder of embed", vectors)):
        seconds, _ = timed(partial(dist_la.suggest, sorter, data=data, count=30, out=folder / name), device)
        print(f"suggest from a classifier, on the {name}: {seconds:.1f} s")

    def by_k_means():
        x = np.load(folder / "vectors/features.npy")
        return pairwise_distances_argmin(KMeans(30, n_init=1, random_state=0).fit(x).cluster_centers_, x)

    print(f"scikit-learn's k-means on the stored features, with no page: {timed(by_k_means, device)[0]:.1f} s")


def search(count, device):
    centres = torch.randn(100, 96).repeat_interleave(30, dim=0) + 0.7 * torch.randn(3000, 96)
    directions = torch.randn(96, WIDTH) / torch.arange(1, 97).sqrt()[:, None]
    rows, copies = np.empty((count, WIDTH), np.float32), count // 100
    for part in torch.from_numpy(rows).split(1 << 14):
        part.copy_((centres[torch.randint(3000, (len(part),))] + torch.randn(len(part), 96)) @ directions)
    rows[-copies:] = rows[:copies] + (0.3 * torch.randn(copies, 96) @ directions).numpy()
    seconds, (_, near) = timed(lambda: nearest_of_all(UnitRows(rows), UnitRows(rows), 17), device)
    found = (near[-copies:] == np.arange(copies)[:, None]).any(axis=1).sum()
    print(f"nearest_of_all, {count:,} rows of {WIDTH}: {seconds:.1f} s, {found:,} of {copies:,} copies found")
    faiss.normalize_L2(rows)
    some, _ = timed(lambda: faiss.knn(rows[:PEER_QUERIES], rows, 17), device)
    print(f"faiss's exact search: {some * count / PEER_QUERIES:.0f} s, extrapolated from {PEER_QUERIES:,} queries")


def main():
    args = arguments(__doc__, images=100_000, rows=200_000)
    logging.disable(logging.INFO)
    if args.images:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["DIST_LA_CACHE"] = f"{scratch}/cache"
            further_round(args.images, Path(scratch), args.device)
    if args.rows:
        search(args.rows, args.device)


if __name__ == "__main__":
    main()
