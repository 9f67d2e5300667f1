"""The benchmark harness, run as ``python -m compilefast.bench``."""
