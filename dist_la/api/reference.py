"""Each verb's settings in words, for `--help`, `help()` and notebooks, without importing the job."""

import inspect
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

# Generated from the settings by tools/write_settings.py, because importing those takes seconds.
HELP = Path(__file__).with_name("help.json")
F = TypeVar("F", bound=Callable[..., Any])


@cache
def _rows() -> dict[str, list[list[str]]]:
    """Each setting's key, default and help text, by job."""
    rows: dict[str, list[list[str]]] = json.loads(HELP.read_bytes())
    return rows


def describe(name: str) -> str:
    return "\n".join(f"  {key}={default}\n      {text}" for key, default, text in _rows().get(name, []))


def with_settings_of(*names: str) -> Callable[[F], F]:
    """List those jobs' settings in a function's docstring, and in the signature from which notebooks complete."""

    def decorate(function: F) -> F:
        lists = [f"The settings of `{name}`, where a.b=1 is a={{'b': 1}}:\n\n{describe(name)}" for name in names]
        function.__doc__ = "\n\n".join([inspect.getdoc(function) or "", *lists])
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        keys = dict.fromkeys(key.partition(".")[0] for name in names for key, *_ in _rows().get(name, []))
        more = [
            inspect.Parameter(key, rest.KEYWORD_ONLY, default=...) for key in keys if key not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*own, *more])  # type: ignore[attr-defined]
        return function

    return decorate
