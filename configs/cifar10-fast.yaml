# CIFAR-10 in ten epochs, with Muon and growing images.
# The method is Keller Jordan's (arXiv 2404.00498), as tuned in the records of Hiverge and Fulcrum.
# The large rates are theirs, restated for a loss that is the batch's mean.
data: {dataset: cifar10, validation: 0}
blocks:
  Stage:
    arguments: {channels: null}
    layers:
      - {name: conv1, type: Conv, channels: $channels, kernel: 3, padding: 1, bias: false, init: identity}
      - {name: pool, type: Pooling, size: 2}
      - {name: norm1, type: BatchNorm, scale: false, epsilon: 1e-12, update: 0.44, activation: silu}
      - {name: conv2, type: Conv, channels: $channels, kernel: 3, padding: 1, bias: false, init: identity}
      - {name: norm2, type: BatchNorm, scale: false, epsilon: 1e-12, update: 0.44, activation: silu}
network:
  - {name: stem, type: Conv, channels: 24, kernel: 2, init: whiten, activation: gelu}
  - {name: stage1, type: Stage, channels: 64}
  - {name: stage2, type: Stage, channels: 256}
  - {name: stage3, type: Stage, channels: 256}
  - {name: pool, type: Pooling, global: true}
  - {name: head, type: SoftMax, bias: false, init: normal, init_scale: 1, scale: 0.00390625}
augment:
  shift: 2
  flip: alternating
  brightness: 0.07
  contrast: 0.12
  sizes: [{size: 24, stop: 0.4}, {size: 28, stop: 0.73}]
train:
  epochs: 10
  batch_size: 1520
  optimizer: muon
  lr: 0.22
  momentum: 0.655
  muon: {iterations: 3, renormalize: true}
  schedule: linear
  label_smoothing: 0.09
  groups:
    - {match: stem.weight, frozen: true}
    - {kind: bias, optimizer: nesterov, lr: 87, momentum: 0.825, weight_decay: 1.82e-5}
    - {match: stem.bias, stop: 0.02}
    - {match: head, optimizer: nesterov, lr: 823, momentum: 0.825, weight_decay: 1.92e-6}
vote:
  mode: logits
  views:
    - {weight: 2}
    - {weight: 2, flip: true}
    - {shift: [-1, -1]}
    - {shift: [-1, -1], flip: true}
    - {shift: [1, 1]}
    - {shift: [1, 1], flip: true}
calibrate: false
report: false
