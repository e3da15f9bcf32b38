"""Lets `torch.compile` stay on. Its graphs end wherever the probe must see a value, and nowhere else."""
