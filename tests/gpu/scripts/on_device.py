"""The device that the test has chosen, as a script would name CUDA."""

import os

import torch

KIND = os.environ["DEVICE"]
gpu = getattr(torch, KIND)
device = torch.device(KIND, 0)
