"""Refusing, before any work, what would not fit in memory."""

from gpukde.backends.protocol import Backend

SMALL_BYTES = 2**27
"""Less than this is taken without asking how much is free."""


def require_memory(backend: Backend, needed: float, what: str, remedy: str) -> None:
    if needed > SMALL_BYTES and needed > (free := backend.free_memory()):
        raise ValueError(
            f"{what}: that needs {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free on backend "
            f"{backend.name!r}. {remedy}"
        )
