from . import bias_residual, cross_attention, geglu, group_norm, layer_norm, linear_geglu, upsample_conv

for benchmark in (group_norm, layer_norm, bias_residual, geglu, linear_geglu, cross_attention, upsample_conv):
    benchmark.main()
