"""Data sources as users write them, and as they may be stored and shown."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter, ValidationError

from dist_la.errors import UsageError

REDACTED = "<redacted>"
LIST_ROOT = "::"  # `labels.csv::images/` is a list whose paths start in another folder


def is_remote(source: str) -> bool:
    return bool(re.match(r"pipe:|[a-z][a-z0-9+]*://", source))


def is_http(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def redact(source: str) -> str:
    """Without commands, user names, passwords and query strings, any of which may hold a token."""
    if source.startswith("pipe:"):
        return f"pipe:{REDACTED}"
    if not is_remote(source):
        return source
    scheme, _, rest = source.partition("://")
    place, has_query, query = rest.partition("?")
    if "@" in query:  # either a query with an address in it, or a password with a question mark
        return f"{scheme}://{REDACTED}"
    _, has_login, place = place.rpartition("@")
    return f"{scheme}://{REDACTED + '@' if has_login else ''}{place}{'?' + REDACTED if has_query else ''}"


def redact_line(words: Iterable[str]) -> str:
    """A command line, quoted for a shell, without the secrets in its arguments and `key=value` settings."""
    settings = (re.fullmatch(r"([\w.]+=)?(.*)", word, re.S) for word in words)
    return shlex.join((match[1] or "") + redact(match[2]) for match in settings if match)


def for_storage(source: str) -> str:
    """What a run folder may hold, and what may be used from one: paths, and plain HTTP addresses.

    Every other scheme reaches a shell.
    """
    if is_remote(source) and not is_http(source) and not source.startswith("pipe:"):
        return f"{source.partition(':')[0]}://{REDACTED}"
    return redact(source)


def _absolute(source: str) -> str:
    if REDACTED in source:
        raise UsageError(f"{source} is not stored, because it may hold a secret or a command. Give it again")
    if is_remote(source := source.removeprefix("file://")):
        return source
    return LIST_ROOT.join(str(Path(part).expanduser().absolute()) for part in source.split(LIST_ROOT))


Source = Annotated[str, AfterValidator(_absolute)]


def from_storage(stored: str, key: str) -> str:
    """A source that a run folder names. Whoever wrote that, nothing in it reaches a shell."""
    try:
        return TypeAdapter(Source).validate_python(for_storage(stored))
    except ValidationError:
        raise UsageError(f"the run does not store its {key}, which may hold a secret. Give it again") from None
