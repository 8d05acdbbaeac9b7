# MobileNetV3-Large (arXiv 1905.02244) from scratch.
# It needs a folder of photos: data.path=photos/
# Its names are those of timm/mobilenetv3_large_100.ra_in1k.
data: {size: 256, channels: 3}
network:
  - {name: conv_stem, type: Conv, channels: 16, kernel: 3, stride: 2, padding: 1, bias: false}
  - {name: bn1, type: BatchNorm, activation: hard_swish}
  - {name: blocks.0.0, type: DepthwiseSeparable, channels: 16, width: 16, residual: true}
  - {name: blocks.1, type: InvertedResidual, repeat: 2, channels: 24, width: 72, se: false,
     activation: relu, first: {width: 64, stride: 2, residual: false}}
  - {name: blocks.2, type: InvertedResidual, repeat: 3, channels: 40, width: 120, squeezed: 32,
     activation: relu, kernel: 5, first: {width: 72, squeezed: 24, stride: 2, residual: false}}
  - {name: blocks.3.0, type: InvertedResidual, channels: 80, width: 240, se: false,
     stride: 2, residual: false}
  - {name: blocks.3.1, type: InvertedResidual, channels: 80, width: 200, se: false}
  - {name: blocks.3.2, type: InvertedResidual, channels: 80, width: 184, se: false}
  - {name: blocks.3.3, type: InvertedResidual, channels: 80, width: 184, se: false}
  - {name: blocks.4, type: InvertedResidual, repeat: 2, channels: 112, width: 672, squeezed: 168,
     first: {width: 480, squeezed: 120, residual: false}}
  - {name: blocks.5, type: InvertedResidual, repeat: 3, channels: 160, width: 960, squeezed: 240,
     kernel: 5, first: {width: 672, squeezed: 168, stride: 2, residual: false}}
  - {name: blocks.6.0.conv, type: NIN, channels: 960, bias: false}
  - {name: blocks.6.0.bn1, type: BatchNorm, activation: hard_swish}
  - {name: global_pool, type: Pooling, mode: average, global: true}
  - {name: conv_head, type: NIN, channels: 1280, activation: hard_swish}
  - {name: classifier, type: SoftMax}
augment: {crop: 32, resized_crop: 0.08, flip: true}
train: {epochs: 90, batch_size: 128, optimizer: adamw, lr: 2e-3, warmup: 0.05, weight_decay: 0.05,
        label_smoothing: 0.1}
