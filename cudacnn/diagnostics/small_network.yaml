# What `cudacnn doctor` trains: not a good network, but one that reaches most kernels.
data: {dataset: quickstart, size: 12, channels: 3}
network:
  - {name: stem, type: Conv, channels: 64, kernel: 3, padding: 1, bias: false}
  - {type: BatchNorm, activation: relu}
  - {type: Pooling, size: 3, stride: 2, padding: 1}
  - {name: block, type: BasicBlock, channels: 64, stride: 2, project: true}
  - {name: left, type: ConvCFM, input: block, channels: 12, kernel: 3, padding: 1, maps: 5, mix: learned}
  - {name: lrn, type: LRN, size: 3, alpha: 0.1, activation: gelu}
  - {name: right, type: Conv, input: block, channels: 12, kernel: 1, groups: 4, activation: tanh}
  - {name: local, type: LocalConnect, kernel: 3, activation: sigmoid}
  - {name: both, type: Combine, inputs: [lrn, local], mode: product}
  - {name: dense, type: FC, units: 20, activation: sigmoid, dropout: 0.25, sparsity: {target: 0.2, weight: 0.1}}
  - {name: mean, type: Pooling, input: block, mode: average, global: true}
  - {type: Combine, inputs: [dense, mean], mode: flatten}
  - {type: SoftMax, scale: 0.5}
augment: {shift: 1, flip: true, rotate: 10, elastic: 8, noise: 0.02, cutout: 3, brightness: 0.2,
          mixup: 0.4, randaugment: {operations: 2}}
train:
  batch_size: 8
  optimizer: muon
  lr: 0.01
  muon: {iterations: 2}     # more would amplify rounding in the directions that 8 images leave empty
  clip: 5
  average: 0.9
  weight_decay: 1e-3
  label_smoothing: 0.1
  groups: [{kind: bias, optimizer: adamw, lr: 1e-3}]
