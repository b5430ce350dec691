"""The images whose labels an encoder has learned. No accuracy may count them, or their copies.

An encoder keeps a record of them among its weights: for each, the bytes of its digest and then its sketch.
"""

import numpy as np
import torch
from torch import Tensor

from dist_la.measures.copies import Evidence, chains

_DIGEST_BYTES = 8


def tuned_record(evidence: Evidence, rows: np.ndarray) -> Tensor:
    """uint8 [n, bytes]: the record of these `rows` of a set."""
    digests = evidence.digests[rows].astype("<u8")[:, None].view(np.uint8)
    return torch.from_numpy(np.concatenate([digests, evidence.sketches[rows]], axis=1))


def among_tuned(record: Tensor, evidence: Evidence) -> np.ndarray:
    """A mask [N] of the images of `evidence` that are in the `record`, or are copies of one that is."""
    if not len(record):
        return np.zeros(len(evidence.digests), bool)
    digests, sketches = map(np.ascontiguousarray, np.split(record.numpy(), [_DIGEST_BYTES], axis=1))
    of_tuned, of_given = chains(Evidence(digests.view("<u8")[:, 0], sketches, is_compared=True), evidence)
    return np.isin(of_given, of_tuned)
