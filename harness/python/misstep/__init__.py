"""The Python side of misstep. It needs nothing but the PyTorch of the script that it runs in."""
