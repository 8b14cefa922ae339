"""Keep two threads out of one stream."""

import threading
from typing import NoReturn

from audionnx.errors import InputError


class OneCaller:
    """A `with` block that refuses a second thread. Waiting would only shuffle two recordings."""

    def __init__(self, what: str) -> None:
        self._what, self.lock = what, threading.RLock()

    def __enter__(self) -> None:
        if not self.lock.acquire(False):
            raise self.refusal()

    def refusal(self) -> InputError:
        return InputError(
            f"Two threads called this {self._what} at once, and it holds one stream's state.",
            advice="Give each thread its own, or serve them all from a StreamPool.",
        )

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return OneCaller, (self._what,)  # a lock cannot be pickled


class NoCopies:
    """A copy of a live stream would share its buffers, so that each spoiled the other's state."""

    def __copy__(self, *_: object) -> NoReturn:
        raise InputError(
            f"A {type(self).__name__} cannot be copied.",
            advice="Make another, and give it this one's state with restore(snapshot()).",
        )

    __deepcopy__ = __copy__
