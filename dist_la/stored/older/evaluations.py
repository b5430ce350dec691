"""The folders of evaluations in formats 1 and 2, whose digests this version does not compute."""

from typing import Any


def upgraded_identity(stored: dict[str, Any], wanted: dict[str, Any], is_finished: bool) -> dict[str, Any]:
    """Go by the folder's name, which spells out the settings. A stopped job resumes.

    A result is never used again, since resized copies may have inflated it.
    """
    if stored["format"] >= 3:
        return stored
    return stored | {"task": wanted["task"], "contents": None if is_finished else wanted["contents"]}
