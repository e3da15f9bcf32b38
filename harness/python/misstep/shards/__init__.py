"""Knows where each element of a sharded model lies, as the library that shards it has laid them out.

It reads, and starts no collective. `registry` is the way in.
"""
