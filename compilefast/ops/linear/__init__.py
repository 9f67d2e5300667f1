"""Linear layers' epilogues: GEGLU, bias and residual."""
