# A larger network, for the last few errors on MNIST.
# Score it with --vote, and for the best score, as an ensemble of three seeds.
data: {dataset: mnist, validation: 0}
blocks:
  Unit:
    arguments: {channels: null, kernel: 3, stride: 1, padding: 0}
    layers:
      - {name: conv, type: Conv, channels: $channels, kernel: $kernel, stride: $stride,
         padding: $padding, bias: false}
      - {name: norm, type: BatchNorm, activation: relu}
network:
  - {name: unit1, type: Unit, channels: 64, kernel: 5}
  - {name: pool1, type: Pooling, size: 2}
  - {name: unit2, type: Unit, channels: 128, padding: 1}
  - {name: unit3, type: Unit, channels: 128}
  - {name: pool2, type: Pooling, size: 2}
  - {name: unit4, type: Unit, channels: 256, padding: 1}
  - {name: unit5, type: Unit, channels: 256}
  - {type: Dropout, rate: 0.25}
  - {name: head, type: SoftMax}
augment: {shift: 3, scale: 0.12, rotate: 20, elastic: 8, cutout: 6, fill: black}
train: {epochs: 40, batch_size: 128, optimizer: nesterov, lr: 0.08, warmup: 0.05, weight_decay: 4e-4,
        label_smoothing: 0.1, average: 0.999}
vote:
  views:
    - {weight: 2}
    - {rotate: 8}
    - {rotate: -8}
    - {scale: 0.08}
    - {scale: -0.08}
    - {shift: [1, 0]}
    - {shift: [-1, 0]}
    - {shift: [0, 1]}
    - {shift: [0, -1]}
