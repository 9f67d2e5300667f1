"""Rewrites of norms, their modulation and the residuals before them."""
