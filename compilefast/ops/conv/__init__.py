"""Convolutions, with what is added to their result."""
