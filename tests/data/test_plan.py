"""Invariant 2, on ids alone."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_la.data.index import Index
from dist_la.data.sources.shard import WHOLE_GROUPS
from dist_la.data.stream.plan import EpochSegment, Plan
from dist_la.runtime.randomness import uniform


def make_index(shard_sizes):
    bounds, empty = np.cumsum([0, *shard_sizes]), np.zeros(0)
    return Index("", [], "", np.zeros(bounds[-1]), empty, empty, empty, bounds)


def steps_of(plan):
    """The real ids of each step that is left."""
    segment, steps = plan.segment, []
    routes = {reader: plan.route(*reader) for reader in np.ndindex(segment.ranks, segment.workers)}
    queues = {reader: route.ids[route.yield_order].tolist() for reader, route in routes.items()}
    for step in range(segment.steps, plan.num_steps):
        takes = [(queues[rank, step % segment.workers], plan.num_real(rank, step)) for rank in range(segment.ranks)]
        steps.append([queue.pop(0) for queue, count in takes for _ in range(count)])
    assert not any(queues.values())
    return steps


segments = st.builds(
    EpochSegment, st.integers(1, 5), st.integers(1, 4), st.sampled_from([WHOLE_GROUPS, 1, 7]), st.integers(0, 40)
)


@given(
    st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(sum),
    st.integers(5, 31),
    st.lists(st.tuples(segments, st.integers(0, 3)), min_size=1, max_size=4),
)
def test_each_image_comes_once_however_the_epoch_is_cut(shard_sizes, batch_size, cuts):
    index, done, seen = make_index(shard_sizes), [], []
    for segment, taken in cuts:
        steps = steps_of(Plan.of_epoch(index, None, batch_size, [*done, segment], (1, 2)))
        assert all(len(step) == batch_size for step in steps[:-1])
        assert sorted(seen + [id for step in steps for id in step]) == list(range(len(index)))
        done.append(replace(segment, steps=(taken := min(taken, len(steps) - 1))))
        assert steps_of(Plan.of_epoch(index, None, batch_size, done, (1, 2))) == steps[taken:]
        seen += [id for step in steps[:taken] for id in step]


@given(segments)
def test_blocks_are_read_forwards_a_few_at_a_time_within_the_buffer(segment):
    route = Plan(make_index([37] * 40), np.arange(1480), 30, segment, (0, 0)).route(0, 0)
    places = [np.flatnonzero(route.blocks == block) for block in set(route.blocks)]
    assert all((np.diff(route.ids[each]) > 0).all() for each in places)
    assert max(sum(each[0] <= now <= each[-1] for each in places) for now in range(0, len(route.ids), 9)) <= 16
    assert (route.yield_order - np.arange(len(route.ids))).max() <= segment.buffer


def test_shards_of_one_class_each_mix_and_epochs_differ():
    index = make_index([1300] * 100)
    for block, least in [(32, 30), (WHOLE_GROUPS, 14)]:
        plans = [
            Plan(index, np.arange(len(index)), 128, EpochSegment(1, 1, block, 2048), (0, epoch)) for epoch in (0, 1)
        ]
        first, second = (route.ids[route.yield_order][5000:5128] for route in (plan.route(0, 0) for plan in plans))
        assert len(set(index.group_of(first))) >= least and len(set(first) & set(second)) < 20


@pytest.mark.parametrize("block", [1, 32, WHOLE_GROUPS])
@pytest.mark.parametrize("subset", [False, True])
def test_a_rank_sorts_only_its_part_and_gets_what_sorting_all_ids_gives(block, subset, monkeypatch):
    index = make_index([0, *range(1, 600)])
    ids = np.arange(0, len(index), 1 + subset)
    first = index.group_bounds[index.group_of(ids)]
    order = ids[np.argsort(uniform((3, 4, 1), ids - (ids - first) % block if block else first)[:, 0], kind="stable")]
    sorted_lengths, argsort = [], np.argsort
    monkeypatch.setattr(np, "argsort", lambda array, **how: sorted_lengths.append(len(array)) or argsort(array, **how))
    for start in (0, len(ids) // 2, len(ids) - 1000):
        plan = Plan(index, ids if subset else None, 64, EpochSegment(64, 1, block, 0), (3, 4))
        assert plan.order(start, start + 1000).tolist() == order[start : start + 1000].tolist()
    assert max(sorted_lengths) < len(ids) / (2 if subset else 30)
