"""How a Python process starts a thread, copies a file, and how it ends. `system_exit` has the one end that is no function."""

from misstep.attach.points import Point

THREAD_START = Point("threading", "Thread.start")
COPY_FILE = Point("shutil", "copyfile")
EXCEPTHOOK = Point("sys", "excepthook")
EXIT_AT_ONCE = Point("os", "_exit")
PROCESS_RUN = Point("multiprocessing.process", "BaseProcess.run")
