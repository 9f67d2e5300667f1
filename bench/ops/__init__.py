"""One micro-benchmark per op: `python -m bench.ops.group_norm`, or `python -m bench.ops` for all."""
