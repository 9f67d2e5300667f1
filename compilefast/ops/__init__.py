"""Fused ops: each has a Triton kernel and a plain PyTorch reference. Channels are the last dimension."""
