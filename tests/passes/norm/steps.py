"""Pieces of transformer blocks for the random programs."""

STEPS = []
