"""Download a file over a poor connection: retry, and go on from what has arrived."""

import contextlib
import logging
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import filelock

from audionnx.core.report import progress

logger = logging.getLogger(__name__)

NETWORK_TIMEOUT_SECONDS = 60
ATTEMPTS = 5


@contextlib.contextmanager
def resumable_file(target: Path) -> Iterator[Path]:
    """Yield a path that holds what earlier tries got, and becomes `target` if the block ends.

    Another process that wants the same file waits. The system frees the lock of one that is killed.
    """
    locks = target.parent.with_name("locks")
    for folder in (target.parent, locks):
        folder.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f"{target.name}.part")
    with filelock.FileLock(locks / target.name):
        try:
            yield unfinished
            unfinished.replace(target)
        finally:
            if unfinished.exists() and not unfinished.stat().st_size:
                unfinished.unlink()


def download(url: str, path: Path, size: int, title: str) -> None:
    """Append to `path` until it has `size` bytes, or the server has no more. Raises `OSError`."""
    import requests  # a tenth of a second that only a download should cost
    from requests.adapters import HTTPAdapter, Retry

    # One more try at connecting, so that a machine with no network is told quickly.
    busy = (408, 429, 500, 502, 503, 504)
    retry = Retry(ATTEMPTS, connect=1, other=0, backoff_factor=0.5, status_forcelist=busy)
    with (
        requests.Session() as session,
        path.open("ab") as file,
        progress(title, size, "B", at_once=True) as bar,
    ):
        for scheme in ("http://", "https://"):  # a hub redirects to another host
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        stalls = 0
        while (start := file.tell()) < size:
            headers = {"Accept-Encoding": "identity"}
            if start:
                headers["Range"] = f"bytes={start}-"
            with session.get(
                url, headers=headers, stream=True, timeout=NETWORK_TIMEOUT_SECONDS
            ) as reply:
                if reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return  # the caller's hash check discards it
                reply.raise_for_status()
                if reply.status_code != HTTPStatus.PARTIAL_CONTENT:
                    file.truncate(file.seek(0))
                try:
                    for block in reply.iter_content(1 << 14):
                        file.write(block)
                        bar.update(len(block))
                        if file.tell() > size:
                            break
                    if "Content-Length" in reply.headers:
                        return  # that was all of it
                except requests.RequestException as error:
                    logger.debug("The download broke off, and is resumed: %r", error)
            stalls += file.tell() <= start
            if stalls == ATTEMPTS:
                raise OSError(f"the server stopped after {file.tell():,} of {size:,} bytes")
