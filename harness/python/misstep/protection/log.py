"""What `protect` says. Without a handler, `logging` prints a warning's bare text to stderr."""

from __future__ import annotations

import logging
from collections import Counter

from misstep.watch.saving import rank_and_count


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Log:
    def __init__(self) -> None:
        self.windows = 0
        self.backoffs = 0
        self.skips: Counter[str] = Counter()  # By the kind of cause.
        self.is_aside = False
        self._rank = 0  # The process group may be gone by the end.
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        logging.getLogger("misstep").warning("misstep: %s", message)

    def say_once(self, message: str) -> None:
        if message not in self._said and rank_and_count()[0] == 0:
            self._said.add(message)
            self.say(message)

    def window_ended(self) -> None:
        self._rank = self._rank if self.windows else rank_and_count()[0]
        self.windows += 1

    def sum_up(self, has_trained: bool) -> None:
        """A launcher or a data loader's worker has trained nothing, and says nothing."""
        if self._rank != 0 or self.is_aside or not (self.windows or has_trained):
            return
        if not self.windows:
            return self.say("nothing was protected: no optimizer of `torch.optim` stepped outside a compiled function")
        kinds = ", ".join(f"{count:,} for {kind}" for kind, count in self.skips.items())
        skips = f"{sum(self.skips.values()):,} skipped ({kinds})" if self.skips else "none skipped"
        backoffs = f"; the GradScaler backed off {_counted(self.backoffs, 'time')}" if self.backoffs else ""
        self.say(f"protected {_counted(self.windows, 'window')}: {skips}{backoffs}")
