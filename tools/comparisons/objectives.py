"""What each loss makes of a frozen encoder's features, as `train adapt epochs=0` would, beside the simple rivals.

python -m tools.comparisons.objectives TRAIN TEST [init_from=timm:resnet18.a1_in1k ...]

Both sources need labels, which only the scoring reads. The backbone runs once, for all rows and seeds. The figures
are those of `eval knn` and `eval fewshot`, for each seed.
"""

import argparse
import time

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F

from dist_la.config import arguments
from dist_la.data.images.views import CentreCrop
from dist_la.data.index import open_index
from dist_la.data.labels.matching import labels_like
from dist_la.encoders.calibration import run_network
from dist_la.encoders.extractor import Extractor
from dist_la.jobs.train import job
from dist_la.jobs.train.adapter import stored_views, train_adapter
from dist_la.measures import knn
from dist_la.measures.few_shot import few_shot_accuracy
from dist_la.models.adapter import Adapter
from dist_la.runtime.context import job_context
from dist_la.runtime.hardware import precision_of_training
from dist_la.runtime.world import World

SHOTS = 5


def spread_labels(gallery, queries, neighbours=10, alpha=0.9, draws=20):
    """The few-shot accuracy of label spreading (Zhou et al., 2004) over a kNN graph that holds the queries too."""
    vectors = F.normalize(torch.cat([gallery.vectors, queries.vectors]))
    nearest = torch.cat([(chunk @ vectors.T).topk(neighbours + 1).indices[:, 1:] for chunk in vectors.split(1024)])
    edges = np.arange(len(vectors)).repeat(neighbours), nearest.flatten().numpy()
    graph = scipy.sparse.csr_array((np.ones(nearest.numel(), np.float32), edges), shape=(len(vectors),) * 2)
    graph = graph + graph.T
    scale = scipy.sparse.diags_array(graph.sum(axis=1) ** -0.5)
    graph, labels, random, hits = scale @ graph @ scale, gallery.labels.numpy(), np.random.default_rng(0), []
    for _ in range(draws):
        scores = given = np.zeros((len(vectors), labels.max() + 1), np.float32)
        for label in np.unique(labels):
            given[random.permutation(np.flatnonzero(labels == label))[:SHOTS], label] = 1
        for _ in range(30):
            scores = alpha * (graph @ scores) + (1 - alpha) * given
        hits.append(scores[len(labels) :].argmax(axis=1) == queries.labels.numpy())
    return 100 * np.mean(hits)


def score(gallery, queries):
    top1 = knn.top_accuracy(gallery, queries, int(gallery.labels.max()) + 1, World())[knn.DEFAULT_K]["top1"]
    return f"{top1:.1f} / {few_shot_accuracy(gallery, queries, SHOTS, World()).top1:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("changes", nargs="*", help="settings of `adapt`, as key=value")
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    _, given = arguments.parse(
        ["train", "adapt", f"data.train={args.train}", "out=unused", "device=cpu", *args.changes]
    )
    with job_context(given) as context:
        prepared, began = job.check(given, context), time.process_time()
        settings, train, encoder, test = prepared.settings, prepared.index, prepared.encoder, open_index(args.test)
        precision = precision_of_training(context.world.device, settings.precision)
        extractor = Extractor(encoder, context.world, settings.data, precision)
        ids, views = stored_views(extractor, train, settings)
        print(
            f"{len(ids)} images at {encoder.image.size} px, stored in {time.process_time() - began:.0f} s of CPU time"
        )
        crop = CentreCrop(encoder.image)
        test_ids, (tested,) = run_network(extractor, encoder.summarise, test, crop, np.arange(len(test)))

        @torch.no_grad()
        def points(network):
            gallery = knn.Points.of(F.normalize(network(views[0])), ids, train.labels)
            return gallery, knn.Points.of(F.normalize(network(tested)), test_ids, labels_like(test, train))

        def new_adapter(seed):
            torch.manual_seed(seed)
            model = settings.model
            (adapter := Adapter(encoder.adapter.widths, model.hidden, model.dim, model.whiten)).calibrate(views[0])
            return adapter

        print(f"{'':32}kNN / {SHOTS}-shot")
        frozen = points(lambda summaries: summaries[:, : encoder.backbone.num_features])
        for name, found in {"frozen": frozen, "untrained adapter": points(new_adapter(0))}.items():
            print(f"{name:32}{score(*found)}")
            print(f"{'  with label spreading':32}     / {spread_labels(*found):.1f}", flush=True)
        paper = settings.la.model_copy(update={"loss": "paper"})
        for name, change in {"method=ir": {"method": "ir"}, "la.loss=paper": {"la": paper}, "default": {}}.items():
            cells = []
            for seed in range(args.seeds):
                adapter, began = new_adapter(seed), time.process_time()
                whitened = torch.stack([adapter.whiten(view) for view in views])
                list(train_adapter(adapter, whitened, settings.model_copy(update={**change, "seed": seed})))
                seconds = time.process_time() - began
                cells.append(score(*points(adapter)))
            print(f"{name:32}{', '.join(cells)}  ({seconds:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
