# CUDA-CNN's branched network-in-network for CIFAR-10.
# With Muon, it trains for 18 epochs where the original took 801.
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
augment: {crop: 8, flip: alternating}
train:
  epochs: 18
  batch_size: 256
  optimizer: muon
  lr: 0.025
  momentum: 0.85
  muon: {iterations: 4}
  weight_decay: 0.04
  schedule: linear
  warmup: 0.02
  label_smoothing: 0.1
  groups:
    - {kind: bias, optimizer: adamw, lr: 3e-3}
    # Orthogonalising fc1's update would take more arithmetic than the rest of the step.
    - {match: [fc1.weight, head.weight], optimizer: adamw, lr: 1e-3, weight_decay: 0.3}
