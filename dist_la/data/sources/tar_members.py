"""Which of a tar's files are its images, and what their labels are.

In a webdataset, the files of one sample share their name up to its first dot: `7.jpg`, `7.seg.png`, `7.cls`. The
rest of the name is the file's role. But in an archive of a folder, `cat.1.jpg` and `cat.2.jpg` are two images.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dist_la.config.data import ReadingSettings
from dist_la.data.sources.shard import count_suffixes
from dist_la.errors import UsageError
from dist_la.storage.files import FORMAT

PACKED_NOTE = b'{"dist_la"'  # how the .json files of `pack` begin
_AUXILIARY = re.compile(  # roles of images that describe another one
    r"(^|[._-])((sem)?seg(m|mentation)?|masks?|depth|disp(arity)?|normals?|labels?|gt|ann(otations?)?|alpha|flow"
    r"|thumb(nail)?)[._-]"
)
_MAIN = re.compile(r"(image|img|rgb|input|colou?r)\.")
_MAX_LABEL = 1000  # characters


@dataclass(slots=True)
class Member:
    name: str
    offset: int
    size: int
    is_image: bool = False
    digest: int = 0
    note: bytes | None = None  # the content of a file that may hold a label
    sample: str = field(init=False)
    role: str = field(init=False)

    def __post_init__(self) -> None:
        dot = self.name.find(".", self.name.rfind("/") + 1)
        self.sample, self.role = (self.name[:dot], self.name[dot + 1 :].lower()) if dot >= 0 else (self.name, "")


@dataclass(slots=True)
class Sample:
    image: Member
    key: str
    name: str | None = None  # of its class
    note: Member | None = None  # the file that gave the class
    digest: int = 0  # of the original, if `pack` has shrunk it


@dataclass
class Found:
    samples: list[Sample] = field(default_factory=list)
    naming: Literal["given", "folders", "shard"] = "given"
    label_problem: str | None = None
    passed_over: Counter[str] = field(default_factory=Counter)
    is_packed: bool = False


def find_samples(members: Sequence[Member], reading: ReadingSettings, shard: str) -> Found:
    """The images in the order of storage, each with its label. `shard` is the tar's name in messages."""
    groups, found = _group(members), Found()
    wanted = reading.member and _role(reading.member)
    roles = set() if wanted == "all" else _recurring_roles(groups)
    if wanted and roles and wanted not in {member.role for member in members}:
        raise UsageError(f"the samples of {shard} have no member {wanted!r}, but {', '.join(sorted(roles))}")
    with_json = with_others = 0  # images that have a .json of their own, and that have any other file
    for group in groups:
        images = [member for member in group if member.is_image]
        others = {member.role: member for member in group if not member.is_image}
        chosen = images if wanted == "all" or (len(images) == 1 and not wanted) else _choose(images, roles, wanted)
        chosen_names = {image.name for image in chosen}
        for image in images:
            if image.name not in chosen_names:
                found.passed_over[f".{image.role} (choose with `member`)"] += 1
                continue
            found.samples.append(_label(image, others, len(chosen) == 1, reading, found, shard))
            with_json += "json" in others or f"{image.role.rpartition('.')[0]}.json" in others
            with_others += bool(others)
    found.samples.sort(key=lambda sample: sample.image.offset)
    unused = [member.name for member in members if not member.is_image and not member.role.endswith(("cls", "json"))]
    found.passed_over.update(count_suffixes(unused))
    if not any(sample.note for sample in found.samples) and 2 * with_json <= len(found.samples):
        found.naming = "folders" if 2 * with_others > len(found.samples) else "shard"
    elif reading.label_field and not found.is_packed and not any(sample.name for sample in found.samples):
        found.label_problem = found.label_problem or f"no sample of {shard} has label_field={reading.label_field}"
    return found


def _group(members: Sequence[Member]) -> list[list[Member]]:
    """The files of each sample. They may lie anywhere, unless a name recurs: that starts another sample."""
    groups: dict[str, list[dict[str, Member]]] = defaultdict(lambda: [{}])
    last_position: dict[str, int] = {}
    name_counts = Counter(member.name for member in members)
    recurring = {member.sample for member in members if name_counts[member.name] > 1}
    for position, member in enumerate(members):
        same_name = groups[member.sample]
        is_apart = member.sample in recurring and last_position.get(member.sample, position - 1) < position - 1
        if member.name in same_name[-1] or is_apart:
            same_name.append({})
        same_name[-1][member.name] = member
        last_position[member.sample] = position
    return [list(group.values()) for same_name in groups.values() for group in same_name]


def _recurring_roles(groups: Sequence[Sequence[Member]]) -> set[str]:
    """The roles of which most samples have an image, if there are several: `left.jpg` and `right.jpg`, say."""
    images = [[member.role for member in group if member.is_image] for group in groups]
    counts = Counter(role for roles in images for role in set(roles))
    least = max(1, sum(map(bool, images)) / 2)
    roles = {role for role, count in counts.items() if count > least and not re.fullmatch(r"[^a-z]+\.\w+", role)}
    return roles if len(roles) > 1 else set()


def _choose(images: list[Member], roles: set[str], wanted: str | None) -> list[Member]:
    """Of images whose names begin alike, those to use: the `wanted` role, or else one of the recurring `roles`."""
    if named := [image for image in images if image.role == wanted]:
        return named
    images = [image for image in images if not _AUXILIARY.search(image.role)] or images
    rivals = [image for image in images if image.role in roles]
    best = [] if wanted else sorted(rivals, key=_preference)[:1]
    return best + [image for image in images if image.role not in roles]


def _preference(image: Member) -> tuple[bool, bool, bool, str]:
    return not _MAIN.match(image.role), "." in image.role, not image.role.endswith(("jpg", "jpeg")), image.role


def _role(setting: str) -> str:
    return setting.lower().lstrip(".")


def _label(
    image: Member, others: dict[str, Member], is_alone: bool, reading: ReadingSettings, found: Found, shard: str
) -> Sample:
    """Label an image from the `others` of its sample: by what `pack` noted, by `label_field`, or by a .cls file."""
    tag = image.role[: image.role.rfind(".") + 1]  # `left.` of `left.jpg`
    note = others.get(f"{tag}json") or others.get("json")
    if note and note.note and note.note.startswith(PACKED_NOTE):
        found.is_packed = True
        return _packed_sample(image, note, shard)
    wanted, name = reading.label_field, ""
    if wanted and not wanted.endswith(".cls"):
        try:
            name = _field_of(note.note, wanted) if note and note.note else ""
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            found.label_problem = f"cannot take {wanted} from {note and note.name} in {shard}: {cause}"
    else:
        note = others.get(_role(wanted)) if wanted else others.get(f"{tag}cls") or others.get("cls")
        if not note and not wanted and is_alone:
            labels = [member for role, member in others.items() if role.endswith(".cls")]
            note = labels[0] if labels else None
            if len(labels) > 1:
                choices = f"{labels[0].role} and {labels[1].role}"
                found.label_problem = f"the samples of {shard} have both {choices}. Choose one with label_field"
        name = (note.note or b"").decode("utf-8-sig", errors="replace").strip() if note else ""
    if len(name) > _MAX_LABEL:
        name, found.label_problem = "", f"the label of {image.name} in {shard} has over {_MAX_LABEL} characters"
    return Sample(image, image.name, None if name in ("", "-1") else name, note if name else None)


def _field_of(content: bytes, path: str) -> str:
    value: Any = json.loads(content)
    for part in [path] if isinstance(value, dict) and path in value else path.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        raise ValueError("it holds several values, and an image can have only one label")
    return "" if value is None else str(value).strip()


def _packed_sample(image: Member, note: Member, shard: str) -> Sample:
    try:
        packed = json.loads(note.note or b"")
        if packed["dist_la"] > FORMAT:
            raise UsageError(f"{shard} has format {packed['dist_la']}; upgrade dist_la to read it")
        key, name, digest = packed["key"], packed["class"], int(packed.get("digest", "0")[:16], 16)
        if not isinstance(key, str) or not isinstance(name, str | None):
            raise TypeError
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{shard} is corrupt in {note.name}") from None
    return Sample(image, key, name, note, abs(digest))
