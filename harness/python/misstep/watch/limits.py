"""What `watch` and `protect` hold to alike."""

RECENT = 200  # Losses and norms in a capsule.
# Statistics are small. A larger buffer is a mask or a table.
SMALL_BUFFER = 1 << 14
WARM_UP_CALLS = 3  # A model makes its caches and lazy buffers in its first calls.
REPLAN_EVERY = 256  # Calls, after which a walk through a model or a graph costs nothing to speak of.
# A scale that served a moment ago and is now 256 times too large has met no ordinary overflow.
BACKOFFS_FROM_A_GOOD_SCALE = 8
BACKOFFS_FROM_THE_START = 64
