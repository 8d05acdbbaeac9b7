# A small network on bundled images; needs no download.
# They are 6,000 images from Fashion-MNIST.
data: {dataset: quickstart, validation: 0.05}
network:
  - {name: conv1, type: Conv, channels: 16, kernel: 3, padding: same, bias: false}
  - {name: pool1, type: Pooling, size: 2}
  - {name: norm1, type: BatchNorm, activation: relu}
  - {name: conv2, type: Conv, channels: 48, kernel: 3, padding: same, bias: false}
  - {name: pool2, type: Pooling, size: 2}
  - {name: norm2, type: BatchNorm, activation: relu}
  - {name: dense, type: FC, units: 128, activation: relu, dropout: 0.25}
  - {name: head, type: SoftMax}
augment: {flip: true, shift: 1, fill: black}
train: {epochs: 12, batch_size: 64, optimizer: nesterov, lr: 0.04, warmup: 0.1, weight_decay: 2e-3,
        label_smoothing: 0.1}
