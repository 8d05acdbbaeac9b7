# ResNet-50 (arXiv 1512.03385) from scratch.
# It needs a folder of photos: data.path=photos/
data: {size: 256, channels: 3}
blocks:
  Bottleneck:
    arguments: {width: null, stride: 1, project: false}
    layers:
      - {name: conv1, type: Conv, channels: $width, kernel: 1, bias: false}
      - {name: bn1, type: BatchNorm, activation: relu}
      - {name: conv2, type: Conv, channels: $width, kernel: 3, stride: $stride, padding: 1, bias: false}
      - {name: bn2, type: BatchNorm, activation: relu}
      - {name: conv3, type: Conv, channels: 4 * $width, kernel: 1, bias: false}
      - {name: bn3, type: BatchNorm, scale_init: 0}
      - {name: downsample.0, when: $project, input: input,
         type: Conv, channels: 4 * $width, kernel: 1, stride: $stride, bias: false}
      - {name: downsample.1, when: $project, type: BatchNorm}
      - {name: sum, type: Combine, inputs: [bn3, downsample.1], mode: sum, activation: relu}
network:
  - {name: conv1, type: Conv, channels: 64, kernel: 7, stride: 2, padding: 3, bias: false}
  - {name: bn1, type: BatchNorm, activation: relu}
  - {name: maxpool, type: Pooling, size: 3, stride: 2, padding: 1}
  - {name: layer1, type: Bottleneck, width: 64, repeat: 3, first: {project: true}}
  - {name: layer2, type: Bottleneck, width: 128, repeat: 4, first: {stride: 2, project: true}}
  - {name: layer3, type: Bottleneck, width: 256, repeat: 6, first: {stride: 2, project: true}}
  - {name: layer4, type: Bottleneck, width: 512, repeat: 3, first: {stride: 2, project: true}}
  - {name: avgpool, type: Pooling, mode: average, global: true}
  - {name: fc, type: SoftMax}
augment: {crop: 32, resized_crop: 0.08, flip: true}
train: {epochs: 90, batch_size: 256, lr: 0.1, warmup: 0.05, weight_decay: 1e-4, label_smoothing: 0.1}
