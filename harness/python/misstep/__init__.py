"""The Python side of misstep. It needs nothing but the PyTorch of the script that it runs in."""

from __future__ import annotations

TYPE_CHECKING = False  # This file is read as Python starts, and so imports nothing.
if TYPE_CHECKING:
    import os
    from typing import Any


def protect(
    *,
    patience: int | dict[str, Any] | None = 10,
    spike: float | dict[str, Any] | None = None,
    out: str | os.PathLike[str] = "misstep-out",
) -> None:
    """From here on, this process skips an update whose gradient is not finite, as under `misstep protect`.

    `patience`: it stops after more skips in a row than this. `spike`: it also skips a gradient whose norm is more than
    so many times the usual one. Both may be given as in a scenario's `trainer`. `out` is the folder for capsules.
    Another call changes these, and starts the counts anew.
    """
    from misstep import protection
    from misstep.protection.settings import Settings

    protection.install(Settings.of({"patience": patience, "spike": spike}, out))
