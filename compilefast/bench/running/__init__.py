"""Planning a run and steering its worker processes. Only `environment` imports torch."""
