# ConvNeXt-T (arXiv 2201.03545) from scratch.
# It needs a folder of photos: data.path=photos/
# Its names are those of timm/convnext_tiny.fb_in22k. Sizes should be multiples of 32.
data: {size: 256, channels: 3}
blocks:
  ConvNeXtBlock:
    arguments: {width: null, drop_path: 0.0}
    layers:
      - {name: conv_dw, type: Conv, channels: $width, groups: $width, kernel: 7, padding: 3}
      - {name: norm, type: LayerNorm, epsilon: 1e-6}
      - {name: mlp.fc1, type: NIN, matrix: true, channels: 4 * $width, activation: gelu}
      - {name: mlp.fc2, type: NIN, matrix: true, channels: $width}
      - {name: gamma, type: ChannelScale, scale_init: 1e-6}
      - {name: drop_path, type: DropPath, rate: $drop_path}
      - {name: sum, type: Combine, inputs: [drop_path, input], mode: sum}
  ConvNeXtStage:
    arguments: {width: null, depth: null, downsample: true}
    layers:
      - {name: downsample.0, when: $downsample, type: LayerNorm, epsilon: 1e-6}
      - {name: downsample.1, when: $downsample, type: Conv, channels: $width, kernel: 2, stride: 2}
      - {name: blocks, type: ConvNeXtBlock, width: $width, repeat: $depth}
network:
  - {name: stem.0, type: Conv, channels: 96, kernel: 4, stride: 4}
  - {name: stem.1, type: LayerNorm, epsilon: 1e-6}
  - {name: stages.0, type: ConvNeXtStage, width: 96, depth: 3, downsample: false}
  - {name: stages.1, type: ConvNeXtStage, width: 192, depth: 3}
  - {name: stages.2, type: ConvNeXtStage, width: 384, depth: 9}
  - {name: stages.3, type: ConvNeXtStage, width: 768, depth: 3}
  - {name: head.global_pool, type: Pooling, mode: average, global: true}
  - {name: head.norm, type: LayerNorm, epsilon: 1e-6}
  - {name: head.fc, type: SoftMax}
augment: {crop: 32, resized_crop: 0.08, flip: true}
train: {epochs: 90, batch_size: 128, optimizer: adamw, lr: 5e-4, warmup: 0.1, weight_decay: 0.05,
        label_smoothing: 0.1}
