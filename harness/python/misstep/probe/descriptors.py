"""The open files of a process that cases are forked from."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable, Iterator


def _all() -> Iterator[tuple[int, os.stat_result]]:
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            if number > 2:
                yield number, os.fstat(number)


# From before the script, such as a terminal's or `make`'s. Cases that start afresh share these too.
_INHERITED = {(number, status.st_ino) for number, status in _all()}


def _scripts_own() -> list[tuple[int, os.stat_result]]:
    return [(number, status) for number, status in _all() if (number, status.st_ino) not in _INHERITED]


def _can_be_copied(number: int, status: os.stat_result) -> bool:
    if stat.S_ISREG(status.st_mode):
        return status.st_nlink > 0 or fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return not (stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode))


def can_be_copied(is_ours: Callable[[int], bool]) -> bool:
    return all(is_ours(number) or _can_be_copied(number, status) for number, status in _scripts_own())


def reopen() -> None:
    """Copies of a descriptor share its position, and one that writes must go to this case's own copy of the file."""
    for number, status in _scripts_own():
        if not stat.S_ISREG(status.st_mode):
            continue
        link, flags = f"/proc/self/fd/{number}", fcntl.fcntl(number, fcntl.F_GETFL)
        own = os.open(os.readlink(link) if status.st_nlink else link, flags)
        if not flags & os.O_PATH:
            os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, number, inheritable=os.get_inheritable(number))
        os.close(own)
    os.chdir(os.getcwd())
