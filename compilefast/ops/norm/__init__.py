"""GroupNorm and LayerNorm, with the adds before them."""
