# Fine-tunes a pretrained network on your own photos.
# They may be a folder or a CSV: cudacnn train finetune data.path=photos/
data: {size: 192, channels: 3}
network: resnet18
augment: {resized_crop: 0.35, flip: true}
train:
  weights: timm/resnet18.a1_in1k
  min_steps: 180
  batch_size: 32
  optimizer: adamw
  lr: 1e-3
  warmup: 0.1
  weight_decay: 0.05
  label_smoothing: 0.1
  metric: last              # a few dozen validation photos would choose an epoch by luck
  groups:
    - {match: [conv1, bn1, layer1.*, layer2.*], frozen: true}
    - {kind: statistic, frozen: true}
    # The head learns alone at first, so that its random start cannot disturb the features.
    - {match: [layer3.*, layer4.*], start: 0.2}
    - {match: layer3.*, lr_scale: 0.5}
    - {match: fc, lr_scale: 10}
