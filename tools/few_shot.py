"""NCM's accuracy from a few examples per class, on features from `embed`.

python -m tools.few_shot vectors/train vectors/test
"""

import argparse

import numpy as np

from dist_la import NCM
from dist_la.classifiers.features import rows_by_class
from dist_la.encoders.stored_features import StoredFeatures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=StoredFeatures.open)
    parser.add_argument("test", type=StoredFeatures.open)
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--draws", type=int, default=20)
    args = parser.parse_args()
    random, names, scores = np.random.default_rng(0), args.train.class_names(), []
    for _ in range(args.draws):
        rows = np.concatenate([random.permutation(rows)[: args.shots] for rows in rows_by_class(args.train.labels)])
        model = NCM().fit(args.train.vectors[rows], names[rows])
        scores.append(100 * model.score(args.test.vectors, args.test.class_names()))
    print(f"{args.shots}-shot NCM: {np.mean(scores):.1f}%, with a deviation of {np.std(scores):.1f} between draws")


if __name__ == "__main__":
    main()
