"""Timing a call, and the rows of the printed table."""

import statistics
import time
from dataclasses import dataclass

from gpukde.backends import get_backend


@dataclass
class Row:
    """``ratio`` is the peer's time over ours, and should be at least ``target``.

    A row that measures something other than speed leaves the times out and gives ``note`` and ``met``.
    """

    case: str
    seconds: float | None = None
    peer: str = ""
    peer_seconds: float | None = None
    target: float | None = None
    error: float | None = None
    note: str = ""
    met: bool | None = None

    @property
    def ratio(self):
        return self.peer_seconds / self.seconds if self.seconds and self.peer_seconds else None

    def __str__(self):
        met = self.met if self.met is not None or not self.target else self.ratio >= self.target
        cells = [
            self.case,
            milliseconds(self.seconds),
            self.peer,
            milliseconds(self.peer_seconds),
            f"{digits(self.ratio)}×" if self.ratio else "",
            (f"{self.target:.3g}× " if self.target else "")
            + {None: "", True: "met", False: "MISSED"}[None if met is None else bool(met)],
            "" if self.error is None else f"{self.error:.0e}",
            self.note,
        ]
        return "| " + " | ".join(cells) + " |"


HEADER = "| Case | gpukde, ms | Peer | Peer, ms | Ratio | Target | Error | Note |\n" + "|---" * 8 + "|"


def digits(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def milliseconds(seconds):
    return "" if seconds is None else digits(1e3 * seconds)


def timed(call, backend="numpy", budget=0.5, warm=True):
    """Return the median time of ``call``, repeated for about ``budget`` seconds after one warm-up, and its result."""
    wait = get_backend(backend).xp.cuda.Device().synchronize if backend == "cuda" else lambda: None
    if warm:
        call()
    times = []
    while not times or (sum(times) < budget and len(times) < 15):
        wait()
        start = time.perf_counter()
        result = call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result
