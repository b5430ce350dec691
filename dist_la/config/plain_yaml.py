"""Read YAML as text, within limits, and without losing a key that is given twice."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import yaml

from dist_la.errors import UsageError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 32, 10_000


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read(path: Path) -> Any:
    """The file's content, whose scalars are text or None."""
    try:
        with path.expanduser().open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it is larger than the {MAX_BYTES >> 20} MB that a file of settings may have")
        _check(content)
        return yaml.load(content, _TextLoader)
    except (OSError, yaml.YAMLError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


@dataclass
class _Node:
    """A value as large as it would be with its aliases written out."""

    anchor: str | None = None
    is_mapping: bool = False
    size: int = 1
    depth: int = 0
    children: int = 0
    keys: set[str] = field(default_factory=set)


def _check(content: bytes) -> None:
    """Follow the parser's events, and stop at the first that goes too far, before anything is built."""
    open_nodes, anchored, total = [_Node()], dict[str | None, _Node](), 0
    for event in yaml.parse(content, _TextLoader):
        line, parent = event.start_mark.line + 1 if event.start_mark else 0, open_nodes[-1]
        if isinstance(event, yaml.CollectionEndEvent):
            node, parent = open_nodes.pop(), open_nodes[-1]
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise ValueError(f"the alias *{event.anchor} in line {line} names nothing that ends before it")
            total += (node := anchored[event.anchor]).size
        elif isinstance(event, yaml.NodeEvent):
            node, total = _Node(event.anchor, isinstance(event, yaml.MappingStartEvent)), total + 1
        else:
            continue
        if len(open_nodes) + node.depth > MAX_DEPTH:
            raise ValueError(f"line {line} is nested more than {MAX_DEPTH} levels deep")
        if total > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values, once its aliases are written out")
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(node)
            continue
        if isinstance(event, yaml.ScalarEvent) and parent.is_mapping and parent.children % 2 == 0:
            if event.value in parent.keys:
                raise ValueError(f"the key {event.value} is given twice, the second time in line {line}. Join the two")
            parent.keys.add(event.value)
        anchored[node.anchor] = node
        parent.size, parent.depth = parent.size + node.size, max(parent.depth, node.depth + 1)
        parent.children += 1
