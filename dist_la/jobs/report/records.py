"""What runs have written down: their settings, their curves and their evaluations."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dist_la.config import read_yaml
from dist_la.jobs.report.drawing import COLOURS, add_legend, panels, shortened, stroke
from dist_la.jobs.report.page import Block, Picture, Table
from dist_la.storage.metrics import read_metrics
from dist_la.storage.results import metrics_of, results_of
from dist_la.storage.run_folder import RunFolder

_CURVES = {
    "loss": "loss",
    "losses/aggregation": "LA's part of the loss",
    "knn/top1": "sampled kNN top-1 (%)",
    "features/effective_rank": "effective rank",
    "features/view_agreement": "view agreement (%)",
    "neighbours/close": "close neighbours",
    "lr": "learning rate",
    "images_per_second": "images per second",
}
_MOST_POINTS = 400


@dataclass
class Records:
    name: str
    folder: RunFolder

    @cached_property
    def facts(self) -> dict[str, Any]:
        return self.folder.read_record()

    @cached_property
    def series(self) -> dict[str, np.ndarray]:
        """[n, 2] epochs and values, by metric."""
        points = defaultdict(list)
        for record in read_metrics(self.folder.path):
            for name, value in record.items():
                points[name].append((record["epoch"], value))
        return {name: np.array(pairs, float) for name, pairs in points.items()}

    @cached_property
    def results(self) -> dict[str, dict[str, Any]]:
        return results_of(self.folder)


def overview(runs: list[Records]) -> Iterator[Block]:
    rows = []
    for run in (run for run in runs if run.facts):
        config, facts = read_yaml(run.folder.config), run.facts
        steps = f"{int(run.series['step'][-1, 1]) if run.series else 0:,} of {facts['last_step']:,}"
        machine = f"{facts['hardware']['ranks']} × {facts['hardware']['device']}"
        rows.append(
            [
                run.name,
                config["method"].upper(),
                config["model"]["backbone"],
                f"{facts['data']['images']:,}",
                steps,
                machine,
            ]
        )
    if rows:
        yield Table(["Run", "Method", "Backbone", "Images", "Steps", "Hardware"], rows)


def curves(runs: list[Records]) -> Iterator[Block]:
    if names := [name for name in _CURVES if any(name in run.series for run in runs)]:
        (figure, all_axes), handles = panels(len(names), height=2.6), {}
        for axes, name in zip(all_axes, names, strict=True):
            for number, run in enumerate(runs):
                if (points := run.series.get(name)) is not None:
                    means = np.array(
                        [part.mean(axis=0) for part in np.array_split(points, min(len(points), _MOST_POINTS))]
                    )
                    (handles[run.name],) = axes.plot(
                        *means.T, marker="o" * (len(means) < 20), markersize=4, **stroke(number)
                    )
            axes.set(xlabel="epoch", ylabel=_CURVES[name])
        add_legend(figure, handles)
        yield Picture("curves", figure, "When Local Aggregation begins, the loss changes its meaning and may jump.")


def phases(runs: list[Records]) -> Iterator[Block]:
    if not (names := list(dict.fromkeys(name for run in runs for name in run.series if name.startswith("seconds/")))):
        return
    timed = [(number, run) for number, run in enumerate(runs) if "seconds/data" in run.series]
    (figure, (axes,)), bars = panels(1, height=0.6 + 0.17 * len(names) * (0.7 + len(timed))), {}
    for place, (number, run) in enumerate(timed):
        seconds = [run.series[name][:, 1].sum() if name in run.series else 0 for name in names]
        places = np.arange(len(names)) + 0.8 * ((place + 0.5) / len(timed) - 0.5)
        bars[run.name] = axes.barh(places, seconds, 0.8 / len(timed), color=COLOURS[number % len(COLOURS)])
        axes.bar_label(bars[run.name], fmt="{:,.1f}", padding=3, fontsize=9)
    axes.set_yticks(range(len(names)), [shortened(name.removeprefix("seconds/"), 20) for name in names])
    axes.set(xlabel="seconds in all, on the main rank", ylabel="phase", ylim=(len(names) - 0.5, -0.5))
    add_legend(figure, bars)
    yield Picture("phases", figure, "Time per phase. A GPU's work counts in the phase that waits for it.")


def evaluations(runs: list[Records]) -> Iterator[Block]:
    results = [(run.name, name, found) for run in runs for name, found in run.results.items()]
    if not results:
        yield "None yet. The command dist-la eval knn makes one, given labelled images."
        return
    metrics = list(dict.fromkeys(key for *_, found in results for key in metrics_of(found)))
    rows = [
        [run, name, *(f"{found[key]:.1f}" if key in found else "" for key in metrics)] for run, name, found in results
    ]
    yield Table(["Run", "Evaluation", *metrics], rows)

    probes = {
        f"{run}: {name}": {layer: each["top1"] for layer, each in found["by_layer"].items()}
        for run, name, found in results
        if "by_layer" in found
    }
    yield from _lines(
        "probe-by-layer", probes, "layer", "top-1 (%)", "Linear probes. The setting layers= of eval linear adds layers."
    )
    added = {
        f"{run}: {name}, {method}": {str(each["shots"]): each["new"] for each in measured["new_classes"]["added"]}
        for run, name, found in results
        for method, measured in found.get("by_method", {}).items()
        if "new_classes" in measured
    }
    caption = "Classes that were added by their means alone, tested among all classes."
    yield from _lines("new-classes", added, "examples per new class", "top-1 on the new classes (%)", caption)


def _lines(
    name: str, lines: Mapping[str, Mapping[str, float]], xlabel: str, ylabel: str, caption: str
) -> Iterator[Block]:
    """Lines over a shared axis of names."""
    if not lines:
        return
    # Numbers by size, then feature maps, then what comes last in a network or a list.
    last = ("pooled", "embedding", "all")
    ticks = sorted(
        {x for line in lines.values() for x in line}, key=lambda x: (x in last and last.index(x) + 1, len(x), x)
    )
    (figure, (axes,)), handles = panels(1, height=3.4), {}
    for number, (title, line) in enumerate(lines.items()):
        points = sorted((ticks.index(x), y) for x, y in line.items())
        (handles[title],) = axes.plot(*zip(*points, strict=True), marker="os^Dv"[number % 5], **stroke(number))
    axes.set_xticks(range(len(ticks)), [shortened(tick, 16) for tick in ticks])
    axes.set(xlabel=xlabel, ylabel=ylabel)
    add_legend(figure, handles)
    yield Picture(name, figure, caption)
