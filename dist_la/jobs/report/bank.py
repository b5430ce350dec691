"""The paper's analysis of an embedding, on samples of the bank."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress

import numpy as np
import torch

from dist_la.bank.clustering import cluster
from dist_la.bank.memory import MemoryBank
from dist_la.data.images import Unreadable, decode
from dist_la.data.index import Index
from dist_la.data.labels import labels_like
from dist_la.data.plan import Route
from dist_la.data.randomness import sample
from dist_la.data.reader import read
from dist_la.data.views import CentreCrop, ImageSettings
from dist_la.encoders import knn
from dist_la.encoders.encoder import EMBEDDING
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.stored_run import StoredRun
from dist_la.jobs.report.drawing import (
    THUMBNAIL,
    add_legend,
    choose_classes,
    image_map,
    image_rows,
    panels,
    shortened,
    stroke,
)
from dist_la.jobs.report.page import Block, Picture

_LOCAL, _BACKGROUND = 30, (1000, 4096)  # ranks among an image's neighbours
_DENSITY_IMAGES, _TESTED_IMAGES, _MAPPED_IMAGES, _CLUSTERED_IMAGES = 1024, 200, 150, 20_000
_ROWS, _COLUMNS, _VOTERS = 6, 10, 500
Densities = tuple[np.ndarray, np.ndarray, str]


def measure_density(run: StoredRun) -> Densities:
    """Local and background density of a sample, and the ranks that were used, in words."""
    last = max(1, min(_BACKGROUND[1], run.bank.size // 2))
    first = max(1, last * _BACKGROUND[0] // _BACKGROUND[1])
    local = min(_LOCAL, max(1, first // 2))
    cosines, _ = run.nearest(run.rows(sample(np.arange(run.bank.size), _DENSITY_IMAGES)), last + 1)  # 0 is itself
    words = f"ranks 1 to {local}, and {first:,} to {last:,}"
    return cosines[:, 1 : local + 1].mean(dim=1).numpy(), cosines[:, first:].mean(dim=1).numpy(), words


def density(measured: Mapping[str, Densities], all_runs: Sequence[str]) -> Iterator[Block]:
    """A run has the same stroke in every figure, by its place in `all_runs`."""
    if not measured:
        return
    (figure, all_axes), handles = panels(2, height=3.2), {}
    for column, (axes, kind) in enumerate(zip(all_axes, ("local", "background"), strict=True)):
        columns = [np.asarray(each[column]) for each in measured.values()]
        edges = np.histogram_bin_edges(np.concatenate(columns).astype(float), 40)
        for name, values in zip(measured, columns, strict=True):
            shares = 100 * np.histogram(values, edges)[0] / len(values)
            handles[name] = axes.stairs(shares, edges, linewidth=2, **stroke(all_runs.index(name)))
        axes.set(xlabel=f"{kind} density (mean cosine)", ylabel="share of the images (%)")
    add_legend(figure, handles)
    ranks = "; ".join(dict.fromkeys(words for *_, words in measured.values()))
    caption = f"An image's mean cosine to its near and to its farther neighbours ({ranks}). "
    yield Picture("density", figure, caption + "Local Aggregation aims at a high local density on a low background.")


def nearest_images(run: StoredRun, prefix: str) -> Iterator[Block]:
    train, source = run.train, run.val or run.labelled or run.train
    labels = labels_like(source, run.labelled) if run.labelled else np.zeros(len(source), int)
    queries = _embed(run, source, labels, _TESTED_IMAGES if run.labelled else 2 * _ROWS)
    same_set, own_ids = source.fingerprint == train.fingerprint, queries.ids.tolist()
    nearest = [
        [id for id in row if not (same_set and id == own)][: _COLUMNS - 1]
        for own, row in zip(own_ids, run.nearest(queries.vectors, _COLUMNS)[1].tolist(), strict=True)
    ]
    if run.labelled:
        pairs = list(zip(queries.labels.tolist(), _vote(run, run.labelled, source, queries), strict=True))
        names = [shortened(name, 22) for name in run.labelled.classes]
        titles = [names[true] + (f"\ntaken for {names[said]}" if said != true else "") for true, said in pairs]
        groups = {
            f"{how} classified": [place for place, (true, said) in enumerate(pairs) if (true == said) == right][:_ROWS]
            for how, right in (("rightly", True), ("wrongly", False))
        }
    else:
        titles, groups = [shortened(source.key(id), 26) for id in own_ids], {"some": list(range(len(own_ids)))}
    for kind, places in (each for each in groups.items() if each[1]):
        own = thumbnails(source, [own_ids[place] for place in places])
        others = thumbnails(train, [id for place in places for id in nearest[place]])
        rows = [[own[own_ids[place]], *(others[id] for id in nearest[place])] for place in places]
        figure = image_rows(
            rows, [titles[place] for place in places], "the image, then its nearest training images", True
        )
        caption = f"{kind.capitalize()} images" + (", by a kNN vote in the embedding." if run.labelled else ".")
        yield Picture(f"{prefix}nearest-{kind.split()[0]}", figure, caption)


def _embed(run: StoredRun, index: Index, labels: np.ndarray, most: int) -> knn.Points:
    """A sample of the images whose label is not negative, in a random order, since folders are sorted by class."""
    chosen = sample(np.flatnonzero(labels >= 0), most)
    ids, vectors = Extractor(run.encoder, run.world).extract(index, [EMBEDDING], chosen)
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0)).to(ids.device)
    return knn.Points(vectors[EMBEDDING][order], torch.tensor(labels).to(ids)[ids[order]], ids[order])


def _vote(run: StoredRun, voters: Index, source: Index, queries: knn.Points) -> list[int]:
    in_bank, same_set = voters is run.train, voters.fingerprint == source.fingerprint
    gallery = knn.Points.of_bank(run.bank, voters.labels) if in_bank else _embed(run, voters, voters.labels, _VOTERS)
    k = min(knn.DEFAULT_K, max(1, len(gallery.ids) // 10))
    ((_, votes),) = knn.votes(gallery, queries, len(voters.classes), run.world, [k], knn.DEFAULT_TEMPERATURE, same_set)
    return votes[k].argmax(dim=1).tolist()


def class_map(run: StoredRun, prefix: str, wanted: Sequence[str]) -> Iterator[Block]:
    index = run.labelled or run.train
    names = choose_classes(index.classes, wanted) if run.labelled else []
    members = [np.flatnonzero(index.labels == index.classes.index(name)) for name in names] or [np.arange(len(index))]
    groups = np.full(len(index), -1)
    for number, ids in enumerate(members):
        groups[sample(ids, _MAPPED_IMAGES // len(members))] = number
    points = _embed(run, index, groups, _MAPPED_IMAGES)
    points = points.where(points.labels.argsort(stable=True))
    images, titles = thumbnails(index, points.ids.tolist()), [(names or ["unlabelled"])[n] for n in points.labels]
    figure = image_map(points.vectors.cpu().numpy(), [images[id] for id in points.ids.tolist()], titles)
    caption = "Images, placed so that their distances follow those in the embedding, as far as a plane allows."
    yield Picture(f"{prefix}map", figure, caption + " The setting classes= chooses others." * bool(names))


def cluster_images(run: StoredRun, prefix: str) -> Iterator[Block]:
    ids, labels, origin = np.arange(run.bank.size), run.clusters, "the run's latest clustering"
    if labels is None:
        ids, origin = sample(ids, _CLUSTERED_IMAGES), "a clustering made for this page"
        (labels,) = cluster(MemoryBank.from_rows(run.rows(ids)), -(-len(ids) // 40), backend="sharded").labels
    numbers = labels.cpu().numpy()
    sizes = np.bincount(numbers)
    by_size = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    shown = by_size[np.unique(np.linspace(0, 0.75 * (len(by_size) - 1), 2 * _ROWS).round().astype(int))]
    members = [sample(ids[numbers == number], _COLUMNS).tolist() for number in shown]
    images = thumbnails(run.train, [id for row in members for id in row])
    titles = [f"cluster {number}\n{sizes[number]:,} images" for number in shown]
    figure = image_rows([[images[id] for id in row] for row in members], titles, "members, drawn at random")
    yield Picture(
        f"{prefix}clusters", figure, f"{len(shown)} of the {len(by_size):,} clusters of {origin}, from large to small."
    )


def thumbnails(index: Index, ids: Sequence[int]) -> dict[int, np.ndarray]:
    """An unreadable image is grey."""
    crop, found = CentreCrop(ImageSettings(size=THUMBNAIL, crop_fraction=1, interpolation="bicubic")), {}
    with closing(read(index, Route.straight(index, np.unique(np.array(ids, np.int64))))) as contents:
        for id, content in contents:
            found[id] = np.full((THUMBNAIL, THUMBNAIL, 3), 200, np.uint8)
            if isinstance(content, bytes):
                with suppress(Unreadable):
                    (found[id],) = crop(decode(content, THUMBNAIL), [])
    return found
