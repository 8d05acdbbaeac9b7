# Parallel filters of several sizes, on the quickstart data.
# The paths are joined along the channels.
data: {dataset: quickstart, validation: 0.05}
blocks:
  Inception:
    arguments: {width: null}
    layers:
      - {name: point, type: NIN, input: input, channels: $width, bias: false}
      - {type: NIN, input: input, channels: $width, activation: relu}
      - {name: near, type: Conv, channels: 2 * $width, kernel: 3, padding: same, bias: false}
      - {type: NIN, input: input, channels: 8, activation: relu}
      - {name: far, type: Conv, channels: $width, kernel: 5, padding: same, bias: false}
      - {type: Pooling, input: input, size: 3, stride: 1, padding: same}
      - {name: pooled, type: NIN, channels: $width, bias: false}
      - {type: Combine, inputs: [point, near, far, pooled]}
      - {type: Pooling, size: 2}
      - {type: BatchNorm, activation: relu}
network:
  - {type: Conv, channels: 16, kernel: 5, stride: 2, padding: 2, activation: relu}
  - {name: early, type: Inception, width: 8}
  - {name: late, type: Inception, width: 16}
  - {type: SoftMax}
augment: {flip: true}
train: {epochs: 6, batch_size: 64, optimizer: nesterov, lr: 0.03, warmup: 0.1, weight_decay: 2e-3}
