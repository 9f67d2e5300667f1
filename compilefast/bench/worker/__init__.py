"""What runs inside a worker process: one model under one variant."""
