"""The one layer that patches PyTorch, the frameworks on top of it, and Python. The other packages subscribe.

`points` does the patching. `pytorch`, `python` and the file of each framework name the functions that can be
subscribed to, each of them once. Importing these imports no framework, and a function stays as it is until it has a
subscriber.
"""
