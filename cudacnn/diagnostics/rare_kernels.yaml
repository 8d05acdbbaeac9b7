# Reaches the kernels that neither small_network.yaml nor any recipe does. `cudacnn doctor` plans it
# as it plans the recipes, and never trains it.
data: {dataset: quickstart, size: 12}
network:
  - {type: Conv, channels: 4, kernel: 3}
  - {type: BatchNorm}       # at this batch, with so many partial sums that they take an extra launch
  - {type: Conv, channels: 4, kernel: 3, padding: 1, groups: 2}
  - {type: Conv, channels: 6, kernel: 5, method: fft}
  # A map that is scaled by its own maxima, which is not fused as squeeze and excitation is.
  - {name: maps, type: Conv, channels: 6, kernel: 1}
  - {name: maxima, type: Pooling, global: true}
  - {name: scaled, type: Combine, inputs: [maps, maxima], mode: product}
  # The end of an SE-ResNet's block.
  - {name: excited, type: SqueezeExcite, channels: 6, squeezed: 2}
  - {type: Combine, inputs: [excited, maps], mode: sum, activation: relu}
  - {type: Pooling, mode: average, global: true}
  - {type: SoftMax}
train: {batch_size: 2048, accumulate: 2, optimizer: sdca, weight_decay: 1e-3}
