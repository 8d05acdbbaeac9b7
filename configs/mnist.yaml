# CUDA-CNN's MNIST network and augmentation.
# Its schedule is shorter than the original's.
data: {dataset: mnist, validation: 0.05}
network:
  - {name: conv1, type: ConvCFM, channels: 32, kernel: 5, activation: leaky_relu}
  - {name: pool1, type: Pooling, size: 2}
  - {name: conv2, type: ConvCFM, channels: 64, kernel: 5, activation: relu}
  - {name: pool2, type: Pooling, size: 2}
  - {name: fc1, type: FC, units: 512, activation: relu, dropout: 0.5}
  - {name: head, type: SoftMax}
augment: {scale: 0.12, rotate: 12, elastic: 13.6, fill: black}
train: {epochs: 30, batch_size: 128, lr: 0.05, warmup: 0.02, weight_decay: 3e-4, metric: loss}
