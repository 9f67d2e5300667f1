"""Rewrites to e4m3, which run only with `precision="fp8"`."""
