# ResNet-34 (arXiv 1512.03385) from scratch.
# It needs a folder of photos: data.path=photos/
data: {size: 256, channels: 3}
network:
  - {name: conv1, type: Conv, channels: 64, kernel: 7, stride: 2, padding: 3, bias: false}
  - {name: bn1, type: BatchNorm, activation: relu}
  - {name: maxpool, type: Pooling, size: 3, stride: 2, padding: 1}
  - {name: layer1, type: BasicBlock, channels: 64, repeat: 3}
  - {name: layer2, type: BasicBlock, channels: 128, repeat: 4, first: {stride: 2, project: true}}
  - {name: layer3, type: BasicBlock, channels: 256, repeat: 6, first: {stride: 2, project: true}}
  - {name: layer4, type: BasicBlock, channels: 512, repeat: 3, first: {stride: 2, project: true}}
  - {name: avgpool, type: Pooling, mode: average, global: true}
  - {name: fc, type: SoftMax}
augment: {crop: 32, resized_crop: 0.08, flip: true}
train: {epochs: 90, batch_size: 256, lr: 0.1, warmup: 0.05, weight_decay: 1e-4, label_smoothing: 0.1}
