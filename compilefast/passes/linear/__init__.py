"""Rewrites of linear layers and of the adds after them."""
