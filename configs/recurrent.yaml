# An LSTM and a GRU, on the quickstart data.
# The LSTM reads a feature map's rows, and the GRU its columns.
data: {dataset: quickstart, validation: 0.05}
network:
  - {type: Conv, channels: 12, kernel: 5, padding: same, activation: relu}
  - {name: maps, type: Pooling, size: 4}
  - {name: down, type: LSTM, input: maps, units: 64, along: rows, peepholes: true}
  - {name: across, type: GRU, input: maps, units: 64, along: columns}
  - {type: Combine, inputs: [down, across], dropout: 0.1}
  - {type: SoftMax}
augment: {flip: true}
train: {epochs: 10, batch_size: 64, optimizer: adamw, lr: 6e-3, warmup: 0.1, weight_decay: 0.05, clip: 1}
