"""All that compilefast knows about diffusers and transformers."""
