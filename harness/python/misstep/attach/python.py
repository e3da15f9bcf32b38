"""The ways in which a Python process ends. `system_exit` has the one that is no function."""

from misstep.attach.points import Point

EXCEPTHOOK = Point("sys", "excepthook")
EXIT_AT_ONCE = Point("os", "_exit")
PROCESS_RUN = Point("multiprocessing.process", "BaseProcess.run")
