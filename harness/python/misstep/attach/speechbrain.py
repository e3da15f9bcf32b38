"""SpeechBrain's `Brain`, which needs no patch of its own."""

UPDATES = (("speechbrain.core", "optimizers_step"),)
