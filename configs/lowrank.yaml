# Low-rank convolutions, on the quickstart data.
# Each output filters two mixtures of its inputs.
data: {dataset: quickstart, validation: 0.05}
network:
  - {type: Conv, channels: 16, kernel: 3, padding: same, activation: relu}
  - {type: Pooling, size: 2}
  - {name: early, type: LowRankConv, channels: 24, kernel: 3, rank: 2}
  - {type: Pooling, size: 2}
  - {type: BatchNorm, activation: relu}
  - {name: late, type: LowRankConv, channels: 48, kernel: 3, rank: 2}
  - {type: BatchNorm, activation: relu}
  - {type: SoftMax}
augment: {flip: true}
train: {epochs: 6, batch_size: 64, optimizer: nesterov, lr: 0.04, warmup: 0.1, weight_decay: 2e-3}
