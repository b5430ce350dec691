"""Rename the tensors that transformers, DINOv2's training and lightly save to what the networks' authors call them."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

_DINOV2_CHUNKS = {r"\bblocks\.\d+\.(\d+)\.(norm[12]|attn|ls[12]|mlp)\.": r"blocks.\1.\2."}
_TRANSFORMERS_VIT = {
    r"embeddings\.patch_embeddings(\.projection)?": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.(cls_token|mask_token|register_tokens)": r"\1",
    r"\b(encoder\.|model\.)?layer\.(\d+)": r"blocks.\2",
    r"attention\.(attention\.)?([qkv])(uery|ey|alue|_proj)": r"attn.\2",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense|mlp\.(up_proj|weights_in)": "mlp.fc1",
    r"output\.dense|mlp\.(down_proj|weights_out)": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
}


def with_authors_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For a ViT, DINOv2 or DINOv3 under any prefix. timm's filters know their authors' names."""
    if not any(key.endswith("embeddings.cls_token") for key in tensors):
        return _renamed(tensors, _DINOV2_CHUNKS if any(key.endswith("cls_token") for key in tensors) else {})
    is_dinov3 = not any(key.endswith("position_embeddings") for key in tensors)
    found = _renamed(tensors, _TRANSFORMERS_VIT | ({"register_tokens": "storage_tokens"} if is_dinov3 else {}))
    for key in [key for key in found if ".attn.q." in key]:  # DINOv3's keys have no bias
        query = found.pop(key)
        others = [found.pop(key.replace(".attn.q.", f".attn.{part}."), torch.zeros_like(query)) for part in "kv"]
        found[key.replace(".attn.q.", ".attn.qkv.")] = torch.cat([query, *others])
    return found


def with_named_layers(tensors: dict[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Where a network's layers were put into an `nn.Sequential`, give the numbers the names of the `wanted` layers."""
    first, layers = next(iter(wanted)), [*dict.fromkeys(key.partition(".")[0] for key in wanted)]
    ending, names = f"0.{first.partition('.')[2]}", dict[str, str]()
    for start, tensor in tensors.items():
        if f".{start}".endswith(f".{ending}") and tensor.shape == wanted[first].shape:
            prefix = re.escape(start.removesuffix(ending))
            numbers = sorted({int(match[1]) for key in tensors if (match := re.match(rf"{prefix}(\d+)\.", key))})
            names |= {rf"^({prefix}){n}\.": rf"\g<1>{layer}." for n, layer in zip(numbers, layers, strict=False)}
    return _renamed(tensors, names)


def _renamed(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    for pattern, name in names.items():
        tensors = {re.sub(pattern, name, key): tensor for key, tensor in tensors.items()}
    return dict(tensors)
