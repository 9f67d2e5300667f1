"""How one module is accelerated."""
