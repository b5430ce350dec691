"""The help on each verb's settings, for `--help`, `help()` and notebooks. It imports no job."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from dist_la.config import Settings, fields
from dist_la.config.catalogue import COMMANDS

F = TypeVar("F", bound=Callable[..., Any])


def help_rows(kind: type[Settings], without: Collection[str] = ()) -> list[tuple[str, str, str]]:
    """Each setting's key, default and help text."""
    return [
        (key, _spell_default(field), " ".join((field.description or "").split()))
        for key, field in fields(kind)
        if key not in without
    ]


def keyword_rows(name: str) -> list[tuple[str, str, str]]:
    """The `help_rows` of a command's `key=value` settings."""
    return help_rows(COMMANDS[name].settings_class, COMMANDS[name].positional)


def settings_help(name: str) -> str:
    return "\n".join(f"  {key}={default}\n      {text}" for key, default, text in keyword_rows(name))


def _spell_default(field: Any) -> str:
    if field.is_required():
        return "(required)"
    if isinstance(value := field.get_default(call_default_factory=True), tuple):
        return ",".join(map(str, value)) or "[]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def with_settings_of(*names: str) -> Callable[[F], F]:
    """List those jobs' settings in a function's docstring, and in the signature from which notebooks complete."""

    def decorate(function: F) -> F:
        lists = [f"The settings of `{name}`, where a.b=1 is a={{'b': 1}}:\n\n{settings_help(name)}" for name in names]
        function.__doc__ = "\n\n".join([inspect.getdoc(function) or "", *lists])
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        keys = dict.fromkeys(key.partition(".")[0] for name in names for key, *_ in keyword_rows(name))
        more = [
            inspect.Parameter(key, rest.KEYWORD_ONLY, default=...) for key in keys if key not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*own, *more])  # type: ignore[attr-defined]
        return function

    return decorate
