# CIFAR-10 in ten short epochs, with Muon.
# The method is Keller Jordan's (arXiv 2404.00498).
# The large rates are that method's, restated for a loss that is the batch's mean.
data: {dataset: cifar10, validation: 0}
blocks:
  Stage:
    arguments: {channels: null}
    layers:
      - {name: conv1, type: Conv, channels: $channels, kernel: 3, padding: 1, bias: false, init: identity}
      - {name: pool, type: Pooling, size: 2}
      - {name: norm1, type: BatchNorm, scale: false, epsilon: 1e-12, update: 0.4, activation: gelu}
      - {name: conv2, type: Conv, channels: $channels, kernel: 3, padding: 1, bias: false, init: identity}
      - {name: norm2, type: BatchNorm, scale: false, epsilon: 1e-12, update: 0.4, activation: gelu}
network:
  - {name: stem, type: Conv, channels: 24, kernel: 2, init: whiten, activation: gelu}
  - {name: stage1, type: Stage, channels: 64}
  - {name: stage2, type: Stage, channels: 256}
  - {name: stage3, type: Stage, channels: 256}
  - {name: pool, type: Pooling, size: 3}
  - {name: head, type: SoftMax, bias: false, init: normal, init_scale: 1, scale: 0.00390625}
augment: {shift: 2, flip: alternating}
train:
  epochs: 10
  batch_size: 2000
  optimizer: muon
  lr: 0.24
  momentum: 0.6
  muon: {iterations: 3, renormalize: true}
  schedule: linear
  label_smoothing: 0.2
  groups:
    - {match: stem.weight, frozen: true}
    - {kind: bias, optimizer: nesterov, lr: 106, momentum: 0.85, weight_decay: 3.774e-5}
    - {match: stem.bias, stop: 0.3}
    - {match: head, optimizer: nesterov, lr: 1340, momentum: 0.85, weight_decay: 2.985e-6}
vote:
  mode: logits
  views:
    - {weight: 2}
    - {weight: 2, flip: true}
    - {shift: [-1, -1]}
    - {shift: [-1, -1], flip: true}
    - {shift: [1, 1]}
    - {shift: [1, 1], flip: true}
report: false
