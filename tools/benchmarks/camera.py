"""Time `embed` on 12-megapixel JPEGs against a plain timm loop, and compare their features.

python -m tools.benchmarks.camera [--images FOLDER]    # photographs; else two that scikit-learn has

Photographs under 12 megapixels are enlarged to that and given a sensor's noise, which makes files of a camera's size.
The plain loop is a DataLoader with timm's own transform and a worker for each core. Both load the network each round.
"""

import os
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision.datasets import ImageFolder

import dist_la
from dist_la.data.images.views import CentreCrop
from dist_la.runtime.hardware import cores_per_rank
from tools.benchmarks.measuring import arguments, race

SIZE = 4032, 3024


def write_camera_files(args, folder):
    """`args.count` files that all differ, of at most 16 pictures."""
    sources = sorted(args.images.iterdir())[:16] if args.images else load_sample_images().filenames
    noise, contents = np.random.default_rng(0).normal(0, args.noise, (*SIZE[::-1], 1)).round().astype(np.int16), []
    for source in map(Path, sources):
        if (image := Image.open(source)).width * image.height < 12e6:
            values = np.asarray(image.convert("RGB").resize(SIZE, Image.Resampling.BICUBIC)) + noise
            Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(source := folder / "000.jpg", quality=92)
        contents.append(source.read_bytes())
    for number, content in enumerate(islice(cycle(contents), args.count)):
        comment = b"\xff\xfe\0\6" + number.to_bytes(4)  # or `embed` would see the copies, and skip them
        (folder / f"{number:03d}.jpg").write_bytes(content[:2] + comment + content[2:])
    print(f"{args.count} files of {np.mean([len(each) for each in contents]) / 1e6:.1f} MB")


def compare(args, folder):
    (folder / "photos/all").mkdir(parents=True)
    write_camera_files(args, folder / "photos/all")
    features = {}

    def ours(round):
        os.environ["DIST_LA_CACHE"] = str(folder / f"cache-{round}")
        stored = dist_la.embed(f"timm:{args.model}", data=folder / "photos", out=folder / f"features-{round}")
        features["ours"] = torch.tensor(stored.vectors)

    @torch.inference_mode()
    def plain(_):
        network = timm.create_model(args.model, pretrained=True, num_classes=0).eval().to(args.device)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        loader = torch.utils.data.DataLoader(ImageFolder(folder / "photos", transform), 16, num_workers=args.workers)
        features["plain"] = torch.cat([network(images.to(args.device)).cpu() for images, _ in loader])

    seconds = race({"dist_la": ours, "timm and DataLoader": plain}, args.rounds, args.device, args.warm_up)
    print(", ".join(f"{name}: {args.count / spent:.1f} images/s" for name, spent in seconds.items()))
    cosines = F.cosine_similarity(features["ours"], features["plain"])
    print(f"the cosine between their features: {cosines.mean():.4f} on average, and at least {cosines.min():.4f}")

    print("From file to crop alone, which is the cores' work where a GPU runs the network:")
    crop, paths = CentreCrop(dist_la.load_encoder(f"timm:{args.model}").image), sorted(folder.glob("photos/*/*"))[:16]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(timm.create_model(args.model)))
    contenders = {
        "dist_la": lambda _: [crop.of_file(path.read_bytes()) for path in paths],
        "timm's transform": lambda _: [transform(Image.open(path).convert("RGB")) for path in paths],
    }
    race(contenders, args.rounds, args.device, args.warm_up)


if __name__ == "__main__":
    sizes = {"count": 128, "noise": 4.0, "workers": cores_per_rank(), "rounds": 3, "warm_up": 0}
    args = arguments(__doc__, images=None, model="resnet18.a1_in1k", **sizes)
    with TemporaryDirectory() as scratch:
        compare(args, Path(scratch))
