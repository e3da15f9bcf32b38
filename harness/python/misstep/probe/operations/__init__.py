"""Logs what each operation gives in one window, for `misstep compare --trace`."""
