# EfficientNet-B0 (arXiv 1905.11946) from scratch.
# It needs a folder of photos: data.path=photos/
# Its names are those of timm/efficientnet_b0.ra_in1k.
data: {size: 256, channels: 3}
network:
  - {name: conv_stem, type: Conv, channels: 32, kernel: 3, stride: 2, padding: 1, bias: false}
  - {name: bn1, type: BatchNorm, activation: silu}
  - {name: blocks.0.0, type: DepthwiseSeparable, channels: 16, width: 32, se: true, squeezed: 8,
     activation: silu, se_activation: silu, gate: sigmoid}
  # A block is 6 times as wide as its input, and squeezes to a quarter of its input.
  - {name: blocks.1, type: InvertedResidual, repeat: 2, channels: 24, width: 144, squeezed: 6,
     activation: silu, se_activation: silu, gate: sigmoid,
     first: {width: 96, squeezed: 4, stride: 2, residual: false}}
  - {name: blocks.2, type: InvertedResidual, repeat: 2, channels: 40, width: 240, squeezed: 10,
     activation: silu, se_activation: silu, gate: sigmoid, kernel: 5,
     first: {width: 144, squeezed: 6, stride: 2, residual: false}}
  - {name: blocks.3, type: InvertedResidual, repeat: 3, channels: 80, width: 480, squeezed: 20,
     activation: silu, se_activation: silu, gate: sigmoid,
     first: {width: 240, squeezed: 10, stride: 2, residual: false}}
  - {name: blocks.4, type: InvertedResidual, repeat: 3, channels: 112, width: 672, squeezed: 28,
     activation: silu, se_activation: silu, gate: sigmoid, kernel: 5,
     first: {width: 480, squeezed: 20, residual: false}}
  - {name: blocks.5, type: InvertedResidual, repeat: 4, channels: 192, width: 1152, squeezed: 48,
     activation: silu, se_activation: silu, gate: sigmoid, kernel: 5,
     first: {width: 672, squeezed: 28, stride: 2, residual: false}}
  - {name: blocks.6.0, type: InvertedResidual, channels: 320, width: 1152, squeezed: 48,
     activation: silu, se_activation: silu, gate: sigmoid, residual: false}
  - {name: conv_head, type: NIN, channels: 1280, bias: false}
  - {name: bn2, type: BatchNorm, activation: silu}
  - {name: global_pool, type: Pooling, mode: average, global: true}
  - {name: classifier, type: SoftMax}
augment: {crop: 32, resized_crop: 0.08, flip: true}
train: {epochs: 90, batch_size: 128, optimizer: adamw, lr: 2e-3, warmup: 0.05, weight_decay: 0.05,
        label_smoothing: 0.1}
