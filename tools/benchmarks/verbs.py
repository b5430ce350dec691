"""Each verb from Python and from the command line, on a small and a large input, beside its peer in peers.py.

    python -m tools.benchmarks.verbs --images FOLDER

FOLDER has a folder per class. The large input has `--large` of its images and a fifth as many to test on. Each cell is
one run with an empty cache. From Python, the libraries are loaded already; a command loads them anew.
"""

import compileall
import logging
import os
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from dist_la.config.arguments import find_command, parse
from dist_la.jobs import calling
from tools.benchmarks import peers
from tools.benchmarks.measuring import arguments, timed

ENCODER = f"timm:{peers.NETWORK}"
SIZE = f"image.size={peers.SIZE} image.crop_fraction=1"
SETS = "data.train=train-features data.val=val-features out=out"
VERBS = {
    "pack": "pack train out/shards",
    "embed": f"embed {ENCODER} data=val out=out/features {SIZE}",
    "export": f"export {ENCODER} out=out/a.safetensors",
    "knn": f"eval knn {ENCODER} {SETS}",
    "linear": f"eval linear {ENCODER} {SETS}",
    "fit": f"classifier fit {ENCODER} data=train-features out=sorter",
    "predict": "classifier predict sorter data=train-features out=out/a.csv",
    "add": "classifier add out/sorter data=val-features",
    "suggest": f"suggest {ENCODER} data=train-features count=30 out=out/round",
    "clusters": f"clusters {ENCODER} data=train-features out=out/a.csv",
    "neighbours": f"neighbours {ENCODER} query.png data=train-features",
    "duplicates": f"duplicates {ENCODER} data=train-features out=out/a.csv",
    "similar": f"duplicates {ENCODER} data=train-features out=out/a.csv min_cosine=0.95",
}


def call(line):
    return calling.run(*parse(line.split()))


def command(*words):
    subprocess.run([sys.executable, "-m", *map(str, words)], check=True, capture_output=True)


def lay_out(work, paths, count):
    for name, some in {"train": paths[:count], "val": paths[count : count + count // 5]}.items():
        for path in some:
            (work / name / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, work / name / path.parent.name)
        call(f"embed {ENCODER} data={work / name} out={work / name}-features {SIZE}")
    Image.open(paths[-1]).save(work / "query.png")


def measure(work, name, contender, device):
    for folder in ["out", "cache", *["sorter"] * (name == "fit")]:
        shutil.rmtree(work / folder, ignore_errors=True)
    (work / "out").mkdir()
    if name == "add":
        shutil.copytree(work / "sorter", work / "out/sorter")
    return timed(contender, device)[0]


def measure_all(work, names, commands_too, device):
    """By verb, our seconds and the peer's from Python, and then as commands. Ours come last, to leave a classifier."""
    os.chdir(work)
    os.environ["DIST_LA_CACHE"], seconds = str(work / "cache"), {}
    for name in names:
        pairs = [(partial(getattr(peers, name), work), partial(call, VERBS[name]))]
        pairs += [
            (partial(command, "tools.benchmarks.peers", name, work), partial(command, "dist_la", *VERBS[name].split()))
        ]
        seconds[name] = [[measure(work, name, each, device) for each in pair] for pair in pairs[: 1 + commands_too]]
        print(
            work.name, name, *(f"{theirs:.2f} s against our {ours:.2f};" for theirs, ours in seconds[name]), flush=True
        )
    return seconds


def main():
    args = arguments(__doc__, images=None, small=500, large=20_000, only=",".join(VERBS), python_only=False)
    logging.getLogger("dist_la").setLevel(logging.WARNING)
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    compileall.compile_dir(Path(__file__).parents[2] / "dist_la", quiet=1)  # as installing a package does
    paths, names = sorted(args.images.absolute().glob("*/*")), args.only.split(",")
    random.Random(0).shuffle(paths)
    with TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        os.environ["DIST_LA_CACHE"] = scratch
        lay_out(small, paths, args.small)
        lay_out(large, paths, args.large)
        measure_all(small, names, False, args.device)  # which loads the libraries
        columns = [measure_all(work, names, not args.python_only, args.device) for work in (small, large)]
    print("Our seconds / the peer's: small from Python, small as a command, then the large input likewise")
    for name in names:
        cells = [f"{ours:.2f} / {theirs:.2f}" for column in columns for theirs, ours in column[name]]
        verb = find_command(VERBS[name].split())[0].name
        verb += " min_cosine=0.95" * (name == "similar")
        print(f"| `{verb}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
