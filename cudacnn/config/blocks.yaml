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
