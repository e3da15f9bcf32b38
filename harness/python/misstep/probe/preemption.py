"""What `preempt` does to a script: SIGTERM, and SIGKILL once the grace period is over."""

from __future__ import annotations

import os
import signal
import threading
import time

# A process that waits for its SIGKILL begins no batch, which the grace period counts. This is Kubernetes' default.
_IDLE_SECONDS = 30
_CPU_SECONDS_OF_IDLING = 0.3


def is_caught() -> bool:
    return signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, None)


def kill() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def send_sigterm() -> None:
    """The script's handler runs in this call, or just after it."""
    threading.Thread(target=_kill_when_idle, daemon=True).start()
    os.kill(os.getpid(), signal.SIGTERM)


def _kill_when_idle() -> None:
    while True:
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _CPU_SECONDS_OF_IDLING:
            kill()
