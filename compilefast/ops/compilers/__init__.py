"""Helper processes that fill Triton's disk cache, since threads that compile fight for the GIL.

Nothing depends on them. A kernel that they have not compiled is compiled where it is needed.
"""
