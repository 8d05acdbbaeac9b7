# Fine-tunes a pretrained network on your photos.
# Give it a folder or a CSV: cudacnn train finetune data.path=photos/
data: {size: 160, fit: stretch, channels: 3}    # a crop would hide the sides of a wide photo
network: auto               # the network of the weights, and by default convnext_tiny
train:
  weights: auto             # the network's pretrained weights
  probe: true               # fits the head exactly on the frozen features, and scores it
  freeze: auto              # that score decides whether more than the head trains
  class_weights: balanced   # so that a rare class is not ignored
  # The rest applies if epochs follow the probe.
  min_steps: 16             # five epochs, or more for under 100 images
  batch_size: 32
  optimizer: adamw
  lr: 1e-4
  warmup: 0.1
  weight_decay: 0.05
  metric: last              # a few dozen validation photos would choose an epoch by luck
  groups:
    - {part: head, lr_scale: 8}
    - {part: [early, late], kind: statistic, frozen: true}
by_backbone:
  # ConvNeXt's features, from ImageNet-22k, need only a new head. Those from ImageNet-1k suit a new
  # task less well, so the last stage always learns, and random crops keep it from overfitting.
  - match: [resnet*, efficientnet_b0, mobilenetv3_*]
    augment: {resized_crop: 0.35}
    train:
      freeze: early
      min_steps: 72
      lr: 3e-4
      label_smoothing: 0.1
      groups:
        - {part: head, lr_scale: 8}
        # The head learns alone at first, so that an untrained one cannot disturb the features.
        - {part: [early, late], start: 0.2}
        - {part: early, lr_scale: 0.2}
        - {part: [early, late], kind: statistic, frozen: true}
  - match: resnet*          # MobileNets can diverge at this rate
    train: {lr: 1e-3}
  - match: [resnet18, resnet34]     # these gain from the size that they were pretrained at
    data: {size: 224}
    train: {lr: 2e-3, groups: {0: {lr_scale: 5}}}
  - match: dinov2_*         # sizes must be multiples of 14, and transformers need gentler steps
    data: {size: 168}
    train: {lr: 5e-5, clip: 1, groups: [{part: head, lr_scale: 20}, {part: early, lr_scale: 0.2}]}
  # A teacher's answers on many photos can train all of a small network, with its batch norms.
  - match: [resnet*, efficientnet_b0, mobilenetv3_*]
    teacher: true
    data: {size: 288}
    augment:
      randaugment: {magnitude: 15}
      # It trains at 224 pixels. Crops enlarge what they show, so whole photos score best larger.
      sizes: [{size: 0.778, stop: 1}]
    train:
      freeze: none
      lr: 7e-4
      min_steps: 500
      warmup: 0.15
      label_smoothing: 0
      groups: [{part: head, lr_scale: 4}]
