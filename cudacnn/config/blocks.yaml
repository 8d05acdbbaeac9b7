# The blocks that every config may use.

# ResNet-18's and ResNet-34's unit. Its names are those of torchvision's and timm's weights.
BasicBlock:
  arguments: {channels: null, stride: 1, project: false}
  layers:
    - {name: conv1, type: Conv, channels: $channels, kernel: 3, stride: $stride, padding: 1, bias: false}
    - {name: bn1, type: BatchNorm, activation: relu}
    - {name: conv2, type: Conv, channels: $channels, kernel: 3, padding: 1, bias: false}
    - {name: bn2, type: BatchNorm}
    - {name: downsample.0, when: $project, input: input,
       type: Conv, channels: $channels, kernel: 1, stride: $stride, bias: false}
    - {name: downsample.1, when: $project, type: BatchNorm}
    - {name: sum, type: Combine, inputs: [bn2, downsample.1], mode: sum, activation: relu}

# Each output filters its own `rank` mixtures of the input channels.
LowRankConv:
  arguments: {channels: null, kernel: null, rank: 1, stride: 1, padding: 0, activation: identity}
  layers:
    - {name: mix, type: NIN, channels: $channels * $rank, bias: false}
    - {name: filter, type: Conv, channels: $channels, groups: $channels, kernel: $kernel,
       stride: $stride, padding: $padding, activation: $activation}

# The units of EfficientNet and MobileNetV3 follow. Their names are those of timm's weights.

# Scales each channel by a gate that is computed from the whole map.
SqueezeExcite:
  arguments: {channels: null, squeezed: null, activation: relu, gate: sigmoid}
  layers:
    - {name: pool, type: Pooling, mode: average, global: true}
    - {name: conv_reduce, type: NIN, channels: $squeezed, activation: $activation}
    - {name: conv_expand, type: NIN, channels: $channels, activation: $gate}
    - {name: product, type: Combine, inputs: [input, conv_expand], mode: product}

# Filters each of its `width` input channels, then mixes them.
DepthwiseSeparable:
  arguments: {width: null, channels: null, kernel: 3, stride: 1, residual: false, activation: relu,
              se: false, squeezed: 8, se_activation: relu, gate: hard_sigmoid}
  layers:
    - {name: conv_dw, type: Conv, channels: $width, groups: $width,
       kernel: $kernel, stride: $stride, padding: same, bias: false}
    - {name: bn1, type: BatchNorm, activation: $activation}
    - {name: se, when: $se, type: SqueezeExcite, channels: $width, squeezed: $squeezed,
       activation: $se_activation, gate: $gate}
    - {name: conv_pw, type: NIN, channels: $channels, bias: false}
    - {name: bn2, type: BatchNorm}
    - {name: sum, when: $residual, type: Combine, inputs: [bn2, input], mode: sum}

# Expands to `width` channels, filters each of them, and projects to `channels`.
InvertedResidual:
  arguments: {width: null, channels: null, kernel: 3, stride: 1, residual: true,
              activation: hard_swish, se: true, squeezed: 8, se_activation: relu, gate: hard_sigmoid}
  layers:
    - {name: conv_pw, type: NIN, channels: $width, bias: false}
    - {name: bn1, type: BatchNorm, activation: $activation}
    - {name: conv_dw, type: Conv, channels: $width, groups: $width,
       kernel: $kernel, stride: $stride, padding: same, bias: false}
    - {name: bn2, type: BatchNorm, activation: $activation}
    - {name: se, when: $se, type: SqueezeExcite, channels: $width, squeezed: $squeezed,
       activation: $se_activation, gate: $gate}
    - {name: conv_pwl, type: NIN, channels: $channels, bias: false}
    - {name: bn3, type: BatchNorm}
    - {name: sum, when: $residual, type: Combine, inputs: [bn3, input], mode: sum}

# A vision transformer's unit, with timm's names. If the head reads only the class token, the last
# block can `pool` it in its attention, since nothing would use the other tokens' results.
TransformerBlock:
  arguments: {width: null, heads: null, drop_path: 0.0, pool: false}
  layers:
    - {name: norm1, type: LayerNorm, epsilon: 1e-6}
    - {name: attn, type: Attention, heads: $heads, pool: $pool}
    - {name: ls1.gamma, type: ChannelScale, scale_init: 0.1}
    - {name: drop_path1, type: DropPath, rate: $drop_path}
    - {name: pool, when: $pool, input: input, type: FirstToken}
    - {name: sum1, type: Combine, inputs: [drop_path1, pool], mode: sum}
    - {name: norm2, type: LayerNorm, epsilon: 1e-6}
    - {name: mlp.fc1, type: NIN, matrix: true, channels: 4 * $width, activation: gelu}
    - {name: mlp.fc2, type: NIN, matrix: true, channels: $width}
    - {name: ls2.gamma, type: ChannelScale, scale_init: 0.1}
    - {name: drop_path2, type: DropPath, rate: $drop_path}
    - {name: sum2, type: Combine, inputs: [drop_path2, sum1], mode: sum}
