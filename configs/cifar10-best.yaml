# A wider, deeper cifar10-fast, with residuals and cutout.
# It follows arXiv 2404.00498.
data: {dataset: cifar10, validation: 0}
blocks:
  Unit:
    arguments: {channels: null, pools: false, activation: gelu}
    layers:
      - {name: conv, type: Conv, channels: $channels, kernel: 3, padding: 1, bias: false, init: identity}
      - {name: pool, type: Pooling, size: 2, when: $pools}
      - {name: norm, type: BatchNorm, scale: false, epsilon: 1e-12, activation: $activation}
  Stage:
    arguments: {channels: null}
    layers:
      - {name: unit1, type: Unit, channels: $channels, pools: true}
      - {name: unit2, type: Unit, channels: $channels}
      - {name: unit3, type: Unit, channels: $channels, activation: identity}
      - {name: sum, type: Combine, inputs: [unit3, unit1], mode: sum, activation: gelu}
network:
  - {name: stem, type: Conv, channels: 24, kernel: 2, init: whiten, activation: gelu}
  - {name: stage1, type: Stage, channels: 128}
  - {name: stage2, type: Stage, channels: 384}
  - {name: stage3, type: Stage, channels: 512}
  - {name: pool, type: Pooling, size: 3}
  - {name: head, type: SoftMax, bias: false, scale: 0.1111}
augment: {shift: 4, flip: alternating, cutout: 12}
train:
  epochs: 60
  batch_size: 1024
  optimizer: nesterov
  lr: 1.2
  momentum: 0.85
  weight_decay: 1.3e-3
  schedule: linear
  warmup: 0.1
  label_smoothing: 0.2
  average: 0.97
  groups:
    - {match: stem.weight, frozen: true}
    - {match: "*.norm", kind: bias, lr_scale: 64, weight_decay: 2e-5}
    - {match: stem.bias, stop: 0.05}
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
