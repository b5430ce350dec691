"""An encoder, and maybe a classifier after it, as one ONNX model that takes pictures of any size."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import onnx.compose
import onnx.parser
import torch
from torch import Tensor, nn

from dist_la.config.images import ImageSettings
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.extractor import pooled
from dist_la.errors import UsageError

_OPSET = 18  # the first whose Resize can filter as Pillow does
_MOST_BYTES = 2_000_000_000  # of an ONNX file that holds its own weights


class _Network(nn.Module):
    def __init__(self, encoder: Encoder, layer: str, classifier: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.layer, self.classifier = encoder, layer, classifier

    def forward(self, crops: Tensor) -> tuple[Tensor, ...]:
        """`crops` [B, 3, size, size] lie in [0, 255]."""
        images = (crops / 255 - self.encoder.mean) / self.encoder.std
        features = pooled(self.encoder.outputs(images, [self.layer])[self.layer])
        return (features,) if self.classifier is None else (features, self.classifier(features).float())


def to_onnx(encoder: Encoder, layer: str, classifier: nn.Module | None = None, classes: Sequence[str] = ()) -> bytes:
    """The file's content. `classifier` maps the layer's features [B, D] to the probabilities [B, classes]."""
    network, size = _Network(encoder, layer, classifier).eval(), encoder.image.size
    if (num_bytes := sum(tensor.nbytes for tensor in network.state_dict().values())) > _MOST_BYTES:
        raise UsageError(f"the weights take {num_bytes / 1e9:.1f} GB, and an ONNX file holds 2. Use another format")
    try:
        with warnings.catch_warnings(action="ignore"):  # of the exporter's own deprecations
            program: Any = torch.onnx.export(
                network,
                (torch.zeros(2, 3, size, size),),
                input_names=["crops"],
                output_names=["features", "probabilities"][: 1 if classifier is None else 2],
                dynamic_shapes=[{0: "batch"}],
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UsageError(f"torch cannot write {encoder.model.backbone} as ONNX: {cause}") from None
    core = program.model_proto
    for node in core.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    del core.graph.metadata_props[:]
    cropping = centre_crop_model(encoder.image, core.ir_version)
    model = onnx.compose.merge_models(cropping, core, [("crop_result", "crops")], producer_name="dist_la")
    about = {"backbone": encoder.model.backbone, "layer": layer, "image": json.dumps(encoder.image.identity())}
    onnx.helper.set_model_props(model, about | ({"classes": json.dumps(list(classes))} if classes else {}))
    return bytes(model.SerializeToString())


def centre_crop_model(image: ImageSettings, ir_version: int) -> onnx.ModelProto:
    """`CentreCrop` as a graph. Like Pillow, it resizes across and then down, and rounds after each."""
    mode = {"bilinear": "linear", "bicubic": "cubic"}[image.interpolation]

    def resize(old: str, new: str) -> str:
        return f"""
            {new}_exact = Resize <mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1>
                ({old}, , , {new}_shape)
            {new}_raised = Add ({new}_exact, half)
            {new}_rounded = Floor ({new}_raised)
            {new} = Clip ({new}_rounded, black, white)"""

    text = f"""
        <ir_version: {ir_version}, opset_import: ["" : {_OPSET}]>
        centre_crop (uint8[batch, height, width, 3] images) => (float[batch, 3, {image.size}, {image.size}] result)
        <int64 short = {{{image.resized_side}}}, int64 size = {{{image.size}}}, int64[2] axes = {{2, 3}},
         float half = {{0.5}}, float black = {{0}}, float white = {{255}}>
        {{
            planes = Transpose <perm = [0, 3, 1, 2]> (images)
            values = Cast <to = 1> (planes)
            sides = Shape <start = 2> (planes)
            shorter = ReduceMin (sides)
            stretched = Mul (sides, short)
            new_sides = Div (stretched, shorter)
            new_height, new_width = Split <num_outputs = 2> (new_sides)

            kept = Shape <end = 3> (planes)
            narrow_shape = Concat <axis = 0> (kept, new_width)
            {resize("values", "narrow")}

            batch_and_bands = Shape <end = 2> (planes)
            small_shape = Concat <axis = 0> (batch_and_bands, new_sides)
            {resize("narrow", "small")}

            margins = Sub (new_sides, size)
            float_margins = Cast <to = 1> (margins)
            half_margins = Mul (float_margins, half)
            float_starts = Round (half_margins)
            starts = Cast <to = 7> (float_starts)
            ends = Add (starts, size)
            result = Slice (small, starts, ends, axes)
        }}"""
    return onnx.compose.add_prefix(onnx.parser.parse_model(text), "crop_", rename_inputs=False)
