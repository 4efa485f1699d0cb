"""Cutting a job into launches that each end soon, even at their worst."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpukde.backends.cuda.device import Device
from gpukde.backends.values import Array
from gpukde.progress import progress

# Far below a display's watchdog, and short enough for Ctrl-C.
LAUNCH_SECONDS = 0.25
MULTIPROCESSOR_RATE = 1e11
# This many queries on each multiprocessor hide the cost of a launch.
BUSY_QUERIES = 4096
LEAST_LEAVES = 128
ALL_LEAVES = 2**30


class Slots(NamedTuple):
    """A launch's queries, as ``struct Queries`` has them."""

    first: int
    stop: int
    order: Array | None = None
    most_leaves: int = ALL_LEAVES
    unfinished: Array | None = None

    @property
    def size(self) -> int:
        return self.stop - self.first


def launch_instructions(device: Device) -> float:
    return LAUNCH_SECONDS * MULTIPROCESSOR_RATE * device.multiprocessors


def paced(
    device: Device, count: int, instructions: float, multiple: int, most: int | None = None
) -> Iterator[tuple[int, int]]:
    """Cut ``count`` items, each at worst ``instructions`` of work, into launches."""
    size = min(launch_instructions(device) / instructions, most or count)
    if 0 < count <= size:
        yield 0, count
        return
    step = max(1, int(size) // multiple) * multiple
    with progress(count) as advance:
        for start in range(0, count, step):
            yield start, min(count, start + step)
            device.synchronize()
            advance(step)


def paced_walks(
    device: Device,
    count: int,
    order: Array | None,
    leaves: int,
    leaf_instructions: float,
    multiple: int,
    forget: Callable[[Array], None] = lambda queries: None,
) -> Iterator[Slots]:
    """Cut ``count`` queries, which walk a tree and may each need all its leaves, into launches.

    Most need few, and launches sized for all would leave the chip idle. So walks get an allowance of leaves. Those that
    run out go to ``forget``, and start again in smaller launches with a larger allowance.
    """
    xp, allowance = device.xp, LEAST_LEAVES
    while count:
        busy = min(count, BUSY_QUERIES * device.multiprocessors)
        allowance = max(allowance, int(launch_instructions(device) / (busy * leaf_instructions)))
        # A walk that stops short is wasted, so an allowance near the whole would cost more than it saves.
        if 4 * allowance >= leaves:
            yield from (Slots(*span, order) for span in paced(device, count, leaves * leaf_instructions, multiple))
            return
        unfinished = xp.zeros(count, bool)
        for span in paced(device, count, allowance * leaf_instructions, multiple):
            yield Slots(*span, order, allowance, unfinished)
        order = xp.flatnonzero(unfinished) if order is None else order[xp.flatnonzero(unfinished)]
        count, allowance = len(order), 16 * allowance
        if count:
            forget(order)
