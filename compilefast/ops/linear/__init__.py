"""Linear layers' epilogues: gated activations, bias and residual."""
