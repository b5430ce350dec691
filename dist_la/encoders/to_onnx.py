"""An encoder, and maybe a classifier after it, as one ONNX model that takes pictures of any size."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import onnx.compose
import onnx.parser
import onnxscript.optimizer
import torch
from PIL import Image
from torch import Tensor, nn

from dist_la.data.images.views import CentreCrop, WholeImage
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.extractor import pooled
from dist_la.errors import UsageError

_OPSET = 18  # the first whose Resize can filter as Pillow does
_MOST_BYTES = 2_000_000_000  # of an ONNX file that holds its own weights
# For each framing, as `CentreCrop` and `WholeImage.sides` have them: the sides that the `picture` is resized to, those
# of the `canvas` that it is padded to, and those that are `shown` of the canvas's middle.
_GEOMETRY = {
    "crop": """
        stretched = Mul (sides, resized)  exact = Div (stretched, shorter)  picture = Floor (exact)
        canvas = Identity (picture)  shown = Identity (size)""",
    "squash": "picture = Identity (resized)  canvas = Identity (resized)  shown = Identity (size)",
    "border": """
        stretched = Mul (sides, resized)  exact = Div (stretched, longer)  rounded = Round (exact)
        picture = Max (rounded, one)  canvas = Identity (resized)  shown = Identity (size)""",
    "whole": """
        ratio = Div (longer, shorter)  root = Sqrt (ratio)  exact = Div (steps, root)  wanted = Round (exact)
        across = Max (wanted, fewest)  short = Mul (across, step)
        exact_along = Mul (across, ratio)  wanted_along = Round (exact_along)
        area = Mul (steps, steps)  exact_most = Div (area, across)  most = Floor (exact_most)
        along = Min (wanted_along, most)  long = Mul (along, step)
        exact_thin = Div (long, ratio)  rounded_thin = Round (exact_thin)  thin = Max (rounded_thin, one)
        fitting = Min (short, thin)  fits = Equal (across, wanted)  filled = Where (fits, short, fitting)
        is_long = Equal (sides, longer)
        picture = Where (is_long, long, filled)  canvas = Where (is_long, long, short)  shown = Identity (canvas)""",
}


class _Network(nn.Module):
    def __init__(self, encoder: Encoder, layer: str, classifier: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.layer, self.classifier = encoder, layer, classifier

    def forward(self, crops: Tensor) -> tuple[Tensor, ...]:
        """`crops` [B, 3, H, W] lie in [0, 255]."""
        images = (crops / 255 - self.encoder.mean) / self.encoder.std
        features = pooled(self.encoder.outputs(images, [self.layer])[self.layer])
        return (features,) if self.classifier is None else (features, self.classifier(features).float())


def to_onnx(encoder: Encoder, layer: str, classifier: nn.Module | None = None, classes: Sequence[str] = ()) -> bytes:
    """The file's content. `classifier` maps the layer's features [B, D] to the probabilities [B, classes]."""
    network, view = _Network(encoder, layer, classifier).eval(), encoder.view
    example = view(Image.new("RGB", (200, 100)), [])[0].shape[:2]
    free_sides = {} if example[0] == example[1] else dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
    if (num_bytes := sum(tensor.nbytes for tensor in network.state_dict().values())) > _MOST_BYTES:
        raise UsageError(f"the weights take {num_bytes / 1e9:.1f} GB, and an ONNX file holds 2. Use another format")
    try:
        with warnings.catch_warnings(action="ignore"):  # of the exporter's own deprecations
            program: Any = torch.onnx.export(
                network,
                (torch.zeros(2, 3, *example),),
                input_names=["crops"],
                output_names=["features", "probabilities"][: 1 if classifier is None else 2],
                dynamic_shapes=[{0: "batch", **free_sides}],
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
    cropping = view_model(view, core.ir_version)
    model = onnx.compose.merge_models(cropping, core, [("crop_result", "crops")], producer_name="dist_la")
    about = {"backbone": encoder.model.backbone, "layer": layer, "image": json.dumps(encoder.image.identity())}
    onnx.helper.set_model_props(model, about | ({"classes": json.dumps(list(classes))} if classes else {}))
    return bytes(model.SerializeToString())


def view_model(view: CentreCrop | WholeImage, ir_version: int) -> onnx.ModelProto:
    """`view` as a graph. Like Pillow, it resizes across and then down, and rounds after each."""
    image = view.image
    step, fewest = (view.step, view.fewest_steps) if isinstance(view, WholeImage) else (1, 1)
    mode = {"bilinear": "linear", "bicubic": "cubic"}[image.interpolation]

    def resize(old: str, new: str) -> str:
        return f"""
            {new}_exact = Resize <mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1>
                ({old}, , , {new}_shape)
            {new}_raised = Add ({new}_exact, half)
            {new}_rounded = Floor ({new}_raised)
            {new} = Clip ({new}_rounded, black, white)"""

    numbers = {"resized": image.resized_side, "size": image.size, "step": step, "steps": image.size // step}
    numbers |= {"fewest": fewest, "one": 1, "two": 2}
    text = f"""
        <ir_version: {ir_version}, opset_import: ["" : {_OPSET}]>
        view (uint8[batch, height, width, 3] images) => (float[batch, 3, view_height, view_width] result)
        <int64[2] axes = {{2, 3}}, float half = {{0.5}}, float black = {{0}}, float white = {{255}},
         float[3, 1, 1] fill = {{{", ".join(map(str, image.mean_colour))}}}>
        {{
            {" ".join(f"{name} = Constant <value = double[2] {{{n}, {n}}}> ()" for name, n in numbers.items())}
            planes = Transpose <perm = [0, 3, 1, 2]> (images)
            values = Cast <to = 1> (planes)
            given_sides = Shape <start = 2> (planes)
            sides = Cast <to = 11> (given_sides)
            shorter = ReduceMin (sides)
            longer = ReduceMax (sides)
            {_GEOMETRY[image.framing]}
            new_sides = Cast <to = 7> (picture)
            new_height, new_width = Split <num_outputs = 2> (new_sides)

            kept = Shape <end = 3> (planes)
            narrow_shape = Concat <axis = 0> (kept, new_width)
            {resize("values", "narrow")}

            batch_and_bands = Shape <end = 2> (planes)
            small_shape = Concat <axis = 0> (batch_and_bands, new_sides)
            {resize("narrow", "small")}

            room = Sub (canvas, picture)
            half_room = Div (room, two)
            before = Floor (half_room)
            after = Sub (room, before)
            around = Concat <axis = 0> (before, after)
            pads = Cast <to = 7> (around)
            centred = Sub (small, fill)
            padded = Pad (centred, pads, , axes)
            framed = Add (padded, fill)

            margins = Sub (canvas, shown)
            half_margins = Div (margins, two)
            first = Round (half_margins)
            last = Add (first, shown)
            starts = Cast <to = 7> (first)
            ends = Cast <to = 7> (last)
            result = Slice (framed, starts, ends, axes)
        }}"""
    model = onnxscript.optimizer.optimize(onnx.parser.parse_model(text))  # which drops what this framing does not use
    return onnx.compose.add_prefix(model, "crop_", rename_inputs=False)
