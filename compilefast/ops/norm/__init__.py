"""GroupNorm, LayerNorm and RMSNorm, with the adds before them and the modulation after."""
