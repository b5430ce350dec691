"""A progress bar on a terminal or in a notebook, and an occasional line in a log file."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)
_LOG_SECONDS = 30


class _Bar(tqdm):
    monitor_interval = 0  # or tqdm would leave a thread behind


class Progress:
    """Shows nothing on ranks whose log is silenced."""

    def __init__(self, title: str, total: int, done: int = 0, unit: str = "step") -> None:
        self._title, self._total, self._first, self._done, self._unit = title, total, done, done, unit
        self._start = self._logged = time.monotonic()
        self._note = ""
        shown = (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")) and log.isEnabledFor(
            logging.INFO
        )
        self._bar = _Bar(
            desc=title,
            total=total,
            initial=done,
            unit=unit,
            disable=not shown,
            dynamic_ncols=True,
            leave=False,
            smoothing=0,
        )

    def note(self, text: str) -> None:
        self._note = text
        self._bar.set_postfix_str(text, refresh=False)

    def advance(self, count: int = 1) -> None:
        self._done += count
        self._bar.update(count)
        if self._bar.disable and (now := time.monotonic()) - self._logged > _LOG_SECONDS:
            self._logged = now
            left = (now - self._start) / max(1, self._done - self._first) * (self._total - self._done)
            where = f"{self._title}: {self._unit} {self._done} of {self._total}, {tqdm.format_interval(left)} left"
            log.info("%s", ", ".join(filter(None, [where, self._note])))

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.close()
