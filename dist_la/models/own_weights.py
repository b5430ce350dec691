"""Weights that another program saved: find a backbone's among all that a training checkpoint holds."""

import argparse
import logging
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dist_la.errors import UsageError
from dist_la.models.backbone import Backbone
from dist_la.models.convert import foreign_key

log = logging.getLogger(__name__)

_HEADS = ("fc", "head", "heads", "head_dist", "classifier")  # where classifiers and projection heads lie
# Of two copies of the network, each method evaluates these: DINO's teacher, and MoCo's query encoder.
_PREFERRED = ("teacher", "encoder_q", "base_encoder")
_DEEPEST = 4  # dictionaries within dictionaries


def load_own_weights(backbone: Backbone, path: Path, architecture: str) -> None:
    """Load a `.pth` or safetensors file with torchvision's or timm's names, and refuse it unless the backbone fits."""
    tensors = dict(_flattened(_read(path), "", _DEEPEST))
    if not tensors:
        raise UsageError(f"{path} holds no weights")
    wanted = {foreign_key(key): tensor for key, tensor in backbone.state_dict().items()}
    prefix = _best_prefix(tensors, wanted)
    found = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    found = _adjusted(found, backbone)
    found = {key: value for key, value in wanted.items() if key.endswith("num_batches_tracked")} | found

    shared, unused = [key for key in wanted if key in found], [key for key in found if key not in wanted]
    own_parts = {key.partition(".")[0] for key in wanted} - set(_HEADS)
    resampled = backbone.patch_size > 1  # on loading, to the image size
    problems = {
        "missing": [key for key in wanted if key not in found],
        "of another shape": [
            f"{key} {list(found[key].shape)} for {list(wanted[key].shape)}"
            for key in shared
            if found[key].shape != wanted[key].shape and not (key == "pos_embed" and resampled)
        ],
        # A deeper network's first blocks would fit, and give wrong features.
        "of layers that it lacks": [key for key in unused if key.partition(".")[0] in own_parts],
        "not finite": [key for key in shared if not found[key].isfinite().all()],
    }
    if lines := [f"{len(keys)} {problem}: {_some(keys)}" for problem, keys in problems.items() if keys]:
        heading = f"the weights in {path} do not fit {architecture}. The file's keys are like {_some(tensors, 2)}"
        raise UsageError("\n  ".join([heading, *lines]))
    try:
        backbone.load_state_dict({key: found[foreign_key(key)] for key in backbone.state_dict()})
    except RuntimeError as error:
        raise UsageError(f"pos_embed in {path} does not fit {architecture}: {error}") from None
    log.info("took %d tensors from %s%s", len(wanted), path, f", under {prefix}" if prefix else "")
    if unused:
        only_heads = all(key.partition(".")[0] in _HEADS for key in unused)
        log.log(logging.INFO if only_heads else logging.WARNING, "%s has no use for %s", architecture, _some(unused))


def _read(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # DINO and MAE store their options in one
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        kind = re.search(r"GLOBAL (\S+)", str(error))
        if not kind:
            raise UsageError(f"{path} is not a file of weights that torch.save or safetensors wrote") from None
        raise UsageError(
            f"{path} holds a Python object ({kind[1]}), and loading that could run any code. "
            "Save the weights alone: torch.save(model.state_dict(), path)"
        ) from None
    except Exception as error:  # a damaged file raises many kinds
        raise UsageError(f"cannot read weights from {path}: {error}") from None


def _flattened(tree: Any, prefix: str, depth: int, seen: set[int] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Each tensor under its dotted name, so that {"state_dict": {"module.a": …}} gives state_dict.module.a."""
    seen = set() if seen is None else seen
    if isinstance(tree, Mapping) and depth and id(tree) not in seen:
        seen.add(id(tree))
        for key, value in tree.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value
            elif isinstance(key, str):  # an optimiser numbers its entries
                yield from _flattened(value, f"{prefix}{key}.", depth - 1, seen)


def _best_prefix(keys: Collection[str], wanted: Collection[str]) -> str:
    """What stands before most of the wanted names. Of equally good ones, a preferred one or else the first."""
    starts = ((key, match.end()) for key in keys for match in re.finditer(r"^|\.", key))
    counts = Counter(key[:start] for key, start in starts if key[start:] in wanted)
    return max(counts, key=lambda prefix: (counts[prefix], any(word in prefix for word in _PREFERRED)), default="")


def _adjusted(weights: dict[str, Tensor], backbone: Backbone) -> dict[str, Tensor]:
    """Let timm rename the keys of a ViT's original release, and resample its positions to this image size."""
    if type(net := getattr(backbone, "net", None)).__module__ != "timm.models.vision_transformer":
        return weights
    from timm.models.vision_transformer import checkpoint_filter_fn

    try:
        return checkpoint_filter_fn({key: tensor.float() for key, tensor in weights.items()}, net)
    except (RuntimeError, KeyError, ValueError, AssertionError):
        return weights  # whose misfits are then named


def _some(keys: Collection[str], most: int = 5) -> str:
    return ", ".join(list(keys)[:most]) + (", …" if len(keys) > most else "")
