# DINOv2's ViT-S/14 (arXiv 2304.07193) from scratch.
# It has the register tokens of arXiv 2309.16588.
# It needs a folder of photos: data.path=photos/
# Its names are those of timm/vit_small_patch14_reg4_dinov2.lvd142m. Sizes must be multiples of 14.
data: {size: 252, channels: 3}
network:
  - {name: patch_embed.proj, type: PatchEmbedding, channels: 384, patch: 14}
  - {name: pos_embed, type: PositionEmbedding, grid: 37}
  - {name: reg_token, type: Tokens, count: 4}
  - {name: cls_token, type: Tokens}
  - {name: blocks, type: TransformerBlock, width: 384, heads: 6, repeat: 11}
  - {name: blocks.11, type: TransformerBlock, width: 384, heads: 6, pool: true}
  - {name: norm, type: LayerNorm, epsilon: 1e-6}
  - {name: head, type: SoftMax}
augment: {crop: 28, resized_crop: 0.08, flip: true}
train: {epochs: 90, batch_size: 128, optimizer: adamw, lr: 5e-4, warmup: 0.1, weight_decay: 0.05,
        label_smoothing: 0.1, clip: 1}
