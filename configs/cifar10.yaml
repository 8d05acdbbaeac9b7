# CUDA-CNN's branched network-in-network for CIFAR-10.
# Its schedule is shorter than the original's.
data: {dataset: cifar10, validation: 0.02}
network:
  - {name: conv1, type: ConvCFM, channels: 32, kernel: 5, padding: 2}
  - {name: nin1, type: NIN, channels: 128, activation: relu}
  - {name: pool1, type: Pooling, size: 3, stride: 2, ceil: true}
  - {name: conv2, type: ConvCFM, channels: 64, kernel: 5, padding: 2}
  - {name: nin2, type: NIN, channels: 128, activation: relu}
  - {name: pool2, type: Pooling, size: 3, stride: 2, ceil: true}
  - {name: fork, type: Branch}
  - {name: fc1, type: FC, input: fork, units: 1024, activation: relu, dropout: 0.5}
  - {name: conv3, type: ConvCFM, input: fork, channels: 64, kernel: 3, padding: 1, activation: relu}
  - {name: nin3, type: NIN, channels: 128, activation: relu}
  - {name: join, type: Combine, inputs: [fc1, nin3], mode: flatten}
  - {name: head, type: SoftMax}
augment: {crop: 8, flip: true}
train: {epochs: 100, batch_size: 128, optimizer: nesterov, lr: 0.02, warmup: 0.03, weight_decay: 1e-3,
        label_smoothing: 0.1}
