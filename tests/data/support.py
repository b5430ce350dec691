"""Short ways to look at a source."""

import io
import tarfile

from dist_la.config.data import ReadingSettings
from dist_la.data.index import open_index
from dist_la.data.stream.plan import EpochSegment, Plan
from dist_la.data.stream.reader import read
from tests.support import encoded, picture

JPEG = encoded(picture(0))


def opened(source, **settings):
    return open_index(str(source), reading=ReadingSettings(**settings))


def items(source, **settings):
    index = opened(source, **settings)
    return [(index.key(id), index.class_name(id)) for id in range(len(index))]


def names(source, **settings):
    return [name for _, name in items(source, **settings)]


def epoch(index, ranks=1, workers=1, number=0):
    """The ids and contents that the readers of a shuffled epoch hand on."""
    plan = Plan(index, None, 10, EpochSegment.of(index, ranks, workers, 16), (0, number))
    routes = [plan.route(rank, worker) for rank in range(ranks) for worker in range(workers)]
    return [item for route in routes for item in read(index, route)]


def contents(source, **settings):
    """Each image's bytes, by its key."""
    found = epoch(index := opened(source, **settings))
    assert sorted(id for id, _ in found) == list(range(len(index)))
    return {index.key(id): content for id, content in found}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_members(path, members):
    """A tar of (name, text) pairs, in which a name may recur."""
    with tarfile.open(path, "w") as tar:
        for name, text in members:
            (member := tarfile.TarInfo(name)).size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return path
