"""How a Python process starts a thread, moves a file, and ends. `system_exit` has the one end that is no function."""

from misstep.attach.points import Point

THREAD_START = Point("threading", "Thread.start")
COPY_FILE = Point("shutil", "copyfile")
RENAMES = (Point("os", "rename"), Point("os", "replace"))
EXCEPTHOOK = Point("sys", "excepthook")
EXIT_AT_ONCE = Point("os", "_exit")
PROCESS_RUN = Point("multiprocessing.process", "BaseProcess.run")
