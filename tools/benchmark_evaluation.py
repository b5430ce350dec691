"""kNN and the quick probe against scikit-learn on stored features, and kNN with a gallery of ImageNet's size.

Run it from the checkout, on two outputs of `dist-la embed`: python -m tools.benchmark_evaluation TRAIN VAL
"""

import argparse
import time

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from dist_la.data.labels import match_labels
from dist_la.encoders import knn
from dist_la.encoders.stored_features import StoredFeatures
from dist_la.jobs.evaluate.logistic import fit_tuned, held_out_ids
from dist_la.runtime.hardware import describe
from dist_la.runtime.world import World
from tools.compare_classifiers import tuned_logistic_regression
from tools.measuring import working_memory

K, TEMPERATURE = knn.DEFAULT_K, knn.DEFAULT_TEMPERATURE


def points(x, y):
    return knn.Points(torch.as_tensor(x), torch.as_tensor(y).long(), torch.arange(len(y)))


def our_knn(x, y, x_val):
    gallery, queries = points(F.normalize(torch.as_tensor(x)), y), points(x_val, np.zeros(len(x_val)))
    chunks = knn.votes(gallery, queries, int(y.max()) + 1, World(), [K], TEMPERATURE)
    return torch.cat([by_k[K].argmax(dim=1) for _, by_k in chunks]).numpy()


def their_cosine_knn(x, y, x_val):
    model = KNeighborsClassifier(K, metric="cosine", weights=lambda d: np.exp(-d / TEMPERATURE), n_jobs=-1)
    return model.fit(x, y).predict(x_val)


def their_euclidean_knn(x, y, x_val):
    """The same vote, through scikit-learn's specialised search."""
    model = KNeighborsClassifier(K, algorithm="brute", weights=lambda d: np.exp(-(d**2) / 2 / TEMPERATURE))
    return model.fit(normalize(x), y).predict(normalize(x_val))


def our_probe(x, y, x_val):
    train = points(x, y)
    held_out = torch.isin(train.ids, torch.from_numpy(held_out_ids(len(y), 0.1, seed=0)))
    model, _ = fit_tuned(train, held_out, int(y.max()) + 1, World())
    return (torch.as_tensor(x_val) @ model.weight + model.bias).argmax(dim=1).numpy()


def their_probe(x, y, x_val):
    return tuned_logistic_regression(x, y).fit(x, y).predict(x_val)


def compare(methods, x, y, x_val, y_val):
    """The first method is ours."""
    first = None
    for method in methods:
        start = time.perf_counter()
        predicted = method(x, y, x_val)
        seconds = time.perf_counter() - start
        first = first or (seconds, predicted)
        print(
            f"{method.__name__:20} {seconds:6.1f} s ({seconds / first[0]:.1f}× ours), top-1 "
            f"{100 * np.mean(predicted == y_val):.2f}, {np.sum(predicted != first[1])} predictions differ from ours",
            flush=True,
        )


def large_gallery(size, dim, num_queries):
    torch.manual_seed(0)
    labels, centres = torch.randint(1000, (size + num_queries,)), torch.randn(1000, dim)
    vectors = torch.empty(len(labels), dim)
    for part, chunk in zip(labels.split(1 << 16), vectors.split(1 << 16), strict=True):
        F.normalize(centres[part] + 2 * torch.randn_like(chunk), out=chunk)
    gallery, queries = points(vectors[:size], labels[:size]), points(vectors[size:], labels[size:])
    start = time.perf_counter()
    memory = working_memory(lambda: knn.accuracy(gallery, queries, 1000, World()), torch.device("cpu"))
    seconds = time.perf_counter() - start
    print(f"{num_queries} queries in {size} × {dim}: {seconds:.1f} s, {memory / 1e6:.0f} MB beside the gallery")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=StoredFeatures.open)
    parser.add_argument("val", type=StoredFeatures.open)
    parser.add_argument("--gallery", type=int, default=1_281_167)
    args = parser.parse_args()
    print(describe(torch.device("cpu")))
    x, y, x_val = np.array(args.train.vectors), args.train.labels, np.array(args.val.vectors)
    y_val = match_labels(args.train, args.val)
    compare([our_knn, their_cosine_knn, their_euclidean_knn], x, y, x_val, y_val)
    compare([our_probe, their_probe], x, y, x_val, y_val)
    for num_queries in (1000, 5000):
        large_gallery(args.gallery, 128, num_queries)


if __name__ == "__main__":
    main()
