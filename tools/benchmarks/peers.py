"""What a user would write in place of each verb, with timm, scikit-learn, faiss or webdataset.

Run one as `python -m tools.benchmarks.peers NAME FOLDER`, in a folder that tools/benchmarks/verbs.py has laid out.
"""

import csv
import pickle
import random
import sys
from pathlib import Path

import numpy as np

NETWORK, SIZE = "resnet18.a1_in1k", 64


def stored(folder):
    """The unit-length features of `embed`'s folder, with their keys and labels."""
    x, rows = np.load(folder / "features.npy"), list(csv.DictReader((folder / "items.csv").read_text().splitlines()))
    return x / np.linalg.norm(x, axis=1, keepdims=True), [row["key"] for row in rows], [row["label"] for row in rows]


def one_thread():
    """With more, NumPy's and SciPy's threads compete, and logistic regression takes several times as long."""
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)


def write(path, *columns):
    with path.open("w") as file:
        csv.writer(file).writerows(zip(*columns, strict=True))


def network():
    import timm

    transform = timm.data.create_transform(SIZE, interpolation="bicubic", crop_pct=1)
    return timm.create_model(NETWORK, pretrained=True, num_classes=0).eval(), transform


def pack(work):
    from webdataset import ShardWriter

    paths = sorted(work.glob("train/*/*"))
    random.shuffle(paths)
    with ShardWriter(str(work / "out/%06d.tar"), maxcount=1250, verbose=0) as writer:
        for number, path in enumerate(paths):
            writer.write({"__key__": str(number), path.suffix[1:]: path.read_bytes(), "cls": path.parent.name.encode()})


def embed(work):
    import torch
    from torchvision.datasets import ImageFolder

    model, transform = network()
    loader = torch.utils.data.DataLoader(ImageFolder(work / "val", transform), batch_size=128, num_workers=1)
    with torch.inference_mode():
        np.save(work / "out/features.npy", torch.cat([model(images) for images, _ in loader]).numpy())


def export(work):
    from safetensors.torch import save_file

    save_file(network()[0].state_dict(), work / "out/a.safetensors")


def knn(work):
    from sklearn.neighbors import KNeighborsClassifier

    (x, _, y), (x_val, _, y_val) = stored(work / "train-features"), stored(work / "val-features")
    return KNeighborsClassifier(200, weights=lambda far: np.exp(-(far**2) / 0.14)).fit(x, y).score(x_val, y_val)


def linear(work):
    """The penalty is chosen among three on held-out images."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, ShuffleSplit

    (x, _, y), (x_val, _, y_val) = stored(work / "train-features"), stored(work / "val-features")
    search = GridSearchCV(LogisticRegression(max_iter=300), {"C": [1, 10, 100]}, cv=ShuffleSplit(1, test_size=0.1))
    with one_thread():
        return search.fit(x, y).score(x_val, y_val)


def fit_and_check(x, y, path):
    """With five-fold cross-validation, which `classifier fit` and `classifier add` do too."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    model = LogisticRegression(C=10, max_iter=300)
    with one_thread():
        path.write_bytes(pickle.dumps(model.fit(x, y)))
        return cross_val_score(model, x, y).mean()


def fit(work):
    x, _, y = stored(work / "train-features")
    return fit_and_check(x, y, work / "peer.pickle")


def add(work):
    """Logistic regression takes more examples by fitting again."""
    (x, _, y), (x_new, _, y_new) = stored(work / "train-features"), stored(work / "val-features")
    return fit_and_check(np.concatenate([x, x_new]), y + y_new, work / "out/peer.pickle")


def predict(work):
    model, (x, keys, _) = pickle.loads((work / "peer.pickle").read_bytes()), stored(work / "train-features")
    chances = model.predict_proba(x)
    best = np.argsort(-chances)[:, :3]
    write(work / "out/a.csv", keys, *model.classes_[best].T, *np.take_along_axis(chances, best, 1).round(4).T)


def suggest(work):
    from sklearn.cluster import KMeans

    x, keys, _ = stored(work / "train-features")
    write(work / "out/a.csv", [keys[row] for row in KMeans(30).fit_transform(x).argmin(axis=0)])


def clusters(work):
    import faiss

    x, keys, _ = stored(work / "train-features")
    kmeans = faiss.Kmeans(x.shape[1], round(len(x) ** 0.5), niter=20, min_points_per_centroid=1)
    kmeans.train(x)
    distances, numbers = kmeans.assign(x)
    write(work / "out/a.csv", keys, numbers, distances)


def neighbours(work):
    import torch
    from PIL import Image

    (model, transform), (x, keys, _) = network(), stored(work / "train-features")
    with torch.inference_mode():
        query = model(transform(Image.open(work / "query.png").convert("RGB"))[None])[0].numpy()
    return [keys[row] for row in np.argsort(-x @ query)[:10]]


def duplicates(work):
    import faiss

    x, keys, _ = stored(work / "train-features")
    cosines, rows = faiss.knn(x, x, 2, faiss.METRIC_INNER_PRODUCT)
    write(work / "out/a.csv", keys, rows[:, 1], cosines[:, 1])


similar = duplicates  # which compares no pixels, so this is the same job as ours with `min_cosine`


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
