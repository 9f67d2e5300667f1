"""Attention, with the split into heads."""
