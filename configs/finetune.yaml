# Fine-tunes ResNet-18 on a folder of photos or a CSV: cudacnn train finetune data.path=photos/
# The head learns alone at first, so that its random start cannot disturb the features.
data: {size: 176, channels: 3}
network: resnet18
augment: {crop: 16, resized_crop: 0.4, flip: true}
train:
  weights: timm/resnet18.a1_in1k
  min_steps: 150
  batch_size: 32
  optimizer: adamw
  lr: 1e-3
  warmup: 0.1
  weight_decay: 0.05
  label_smoothing: 0.1
  metric: loss              # accuracy on a few dozen photos is too coarse to choose by
  groups:
    - {match: [conv1, bn1, layer1.*, layer2.*], frozen: true}
    - {match: [layer3.*, layer4.*], start: 0.2}
    - {match: layer3.*, lr_scale: 0.5}
    - {match: fc, lr_scale: 5}
