# A wider, deeper cifar10-fast, with residuals and cutout.
# The network follows arXiv 2404.00498.
data: {dataset: cifar10, validation: 0}
blocks:
  Unit:
    arguments: {channels: null, pools: false, activation: silu}
    layers:
      - {name: conv, type: Conv, channels: $channels, kernel: 3, padding: 1, bias: false, init: identity}
      - {name: pool, type: Pooling, size: 2, when: $pools}
      - {name: norm, type: BatchNorm, scale: false, epsilon: 1e-12, update: 0.44, activation: $activation}
  Stage:
    arguments: {channels: null}
    layers:
      - {name: unit1, type: Unit, channels: $channels, pools: true}
      - {name: unit2, type: Unit, channels: $channels}
      - {name: unit3, type: Unit, channels: $channels, activation: identity}
      - {name: sum, type: Combine, inputs: [unit3, unit1], mode: sum, activation: silu}
network:
  - {name: stem, type: Conv, channels: 24, kernel: 2, init: whiten, activation: gelu}
  - {name: stage1, type: Stage, channels: 128}
  - {name: stage2, type: Stage, channels: 384}
  - {name: stage3, type: Stage, channels: 512}
  - {name: pool, type: Pooling, global: true}
  - {name: head, type: SoftMax, bias: false, init: normal, init_scale: 1, scale: 0.001953125}
augment:
  shift: 4
  flip: alternating
  cutout: 14
  brightness: 0.14
  contrast: 0.12
  sizes: [{size: 24, stop: 0.4}, {size: 28, stop: 0.73}]
train:
  epochs: 36
  batch_size: 1520
  optimizer: muon
  lr: 0.24
  momentum: 0.655
  muon: {iterations: 3, renormalize: true}
  schedule: linear
  label_smoothing: 0.15
  groups:
    - {match: stem.weight, frozen: true}
    - {kind: bias, optimizer: nesterov, lr: 50, momentum: 0.825, weight_decay: 1.82e-5}
    - {match: stem.bias, stop: 0.02}
    - {match: head, optimizer: nesterov, lr: 600, momentum: 0.825, weight_decay: 1.92e-6}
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
