# MobileNetV3-Small (arXiv 1905.02244) from scratch.
# It needs a folder of photos: data.path=photos/
# Its names are those of timm/mobilenetv3_small_100.lamb_in1k.
data: {size: 256, channels: 3}
network:
  - {name: conv_stem, type: Conv, channels: 16, kernel: 3, stride: 2, padding: 1, bias: false}
  - {name: bn1, type: BatchNorm, activation: hard_swish}
  - {name: blocks.0.0, type: DepthwiseSeparable, channels: 16, width: 16, stride: 2, se: true}
  - {name: blocks.1, type: InvertedResidual, repeat: 2, channels: 24, width: 88, se: false,
     activation: relu, first: {width: 72, stride: 2, residual: false}}
  - {name: blocks.2, type: InvertedResidual, repeat: 3, channels: 40, width: 240, squeezed: 64,
     kernel: 5, first: {width: 96, squeezed: 24, stride: 2, residual: false}}
  - {name: blocks.3, type: InvertedResidual, repeat: 2, channels: 48, width: 144, squeezed: 40,
     kernel: 5, first: {width: 120, squeezed: 32, residual: false}}
  - {name: blocks.4, type: InvertedResidual, repeat: 3, channels: 96, width: 576, squeezed: 144,
     kernel: 5, first: {width: 288, squeezed: 72, stride: 2, residual: false}}
  - {name: blocks.5.0.conv, type: NIN, channels: 576, bias: false}
  - {name: blocks.5.0.bn1, type: BatchNorm, activation: hard_swish}
  - {name: global_pool, type: Pooling, mode: average, global: true}
  - {name: conv_head, type: NIN, channels: 1024, activation: hard_swish}
  - {name: classifier, type: SoftMax}
augment: {crop: 32, resized_crop: 0.08, flip: true}
train: {epochs: 90, batch_size: 128, optimizer: adamw, lr: 2e-3, warmup: 0.05, weight_decay: 0.05,
        label_smoothing: 0.1}
