"""Follows a model that is split over the ranks. Each rank measures its own pieces, and the engine adds them up."""
