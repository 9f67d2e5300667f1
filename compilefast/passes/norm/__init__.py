"""Rewrites of GroupNorm and LayerNorm."""
