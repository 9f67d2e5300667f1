"""Running a recorded call again: the guard, the caches and the CUDA graphs."""
