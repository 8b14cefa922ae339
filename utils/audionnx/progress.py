"""A progress bar that stays out of sight unless the work turns out to be long."""

import os
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 2.0


def progress(
    description: str, total: int | None, unit: str, *, at_once: bool = False, wanted: bool = True
) -> Any:
    """A tqdm bar on stderr. Setting `AUDIONNX_NO_PROGRESS` hides every bar."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        leave=False,
        delay=0 if at_once else QUIET_SECONDS,
        disable=not wanted or bool(os.environ.get("AUDIONNX_NO_PROGRESS")),
    )
