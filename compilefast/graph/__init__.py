"""The graph: recording one call, matching patterns in it, and splitting it into stages."""
