# What timm, fastai, Ultralytics, Keras, Lightning and PyTorch call our keys and layers.
# These names are only suggested in errors, never accepted. Case, `_` and `-` are ignored.

keys:
  network: model arch architecture backbone model_name net layers
  extends: base include inherit defaults parent
  augment: augmentation augmentations aug transforms aug_transforms batch_tfms
  report: plots
  vote: tta
  data.path: data_dir data_path data_root dataset_path dir directory folder root train_dir csv
  data.images: image_dir img_dir images_dir
  data.columns: label_col fn_col x_col y_col valid_col
  data.size: imgsz img_size image_size input_size input_shape target_size resize resolution item_tfms
  data.fit: crop_mode crop_to_aspect_ratio pad_to_aspect_ratio resize_method
  data.channels: in_chans in_channels n_in color_mode
  data.validation: valid_pct validation_split val_split val_size val_ratio val valid
  data.folds: kfold k_folds n_folds n_splits cv
  data.test: test_split test_size test_ratio
  data.normalize: mean std normalise normalization
  data.classes: class_names class_map names vocab
  augment.flip: hflip fliplr do_flip horizontal_flip random_flip
  augment.flip_axes: vflip flipud flip_vert vertical_flip
  augment.rotate: degrees max_rotate rotation rotation_range random_rotation
  augment.shift: translate width_shift_range height_shift_range random_translation
  augment.scale: zoom max_zoom zoom_range random_zoom
  augment.resized_crop: min_scale random_resized_crop
  augment.crop: random_crop crop_pct
  augment.fill: fill_mode pad_mode
  augment.brightness: color_jitter hsv_v max_lighting brightness_range
  augment.saturation: hsv_s
  augment.hue: hsv_h
  augment.randaugment: aa auto_augment
  augment.cutout: reprob erasing random_erasing
  augment.mixup: mixup_alpha
  augment.cutmix: cutmix_alpha
  train.epochs: epoch max_epochs n_epoch n_epochs num_epochs nb_epoch
  train.min_steps: steps max_steps
  train.batch_size: batch bs b
  train.accumulate: grad_accum_steps accumulate_grad_batches gradient_accumulation_steps
  train.optimizer: opt opt_func optim optimiser
  train.lr: learning_rate lr0 base_lr lr_base lr_max max_lr initial_learning_rate
  train.momentum: mom moms beta1
  train.beta2: betas opt_betas sqr_mom
  train.weight_decay: wd decay l2
  train.schedule: sched scheduler lr_scheduler lr_schedule cos_lr lrf
  train.warmup: warmup_epochs warmup_steps warmup_ratio pct_start
  train.freeze: unfreeze freeze_backbone freeze_layers
  train.groups: freeze_epochs trainable layer_decay param_groups
  train.label_smoothing: smoothing
  train.clip: clip_grad grad_clip gradient_clip_val clipnorm global_clipnorm max_grad_norm
  train.average: ema ema_decay model_ema model_ema_decay use_ema ema_momentum
  train.class_weights: class_weight
  train.sampling: sampler oversample
  train.weights: pretrained pretrained_path initial_checkpoint checkpoint
  train.metric: eval_metric monitor metrics
  train.patience: early_stopping patience_epochs
  train.save_every: save_period save_freq recovery_interval
  train.precision: amp amp_dtype half fp16 bf16 mixed_precision dtype
  train.seed: random_seed random_state seed_everything

advice:
  use the option `--device`: device devices accelerator gpu gpus
  use the option `--output`: output output_dir project name experiment default_root_dir save_dir
  use the option `--resume`: resume ckpt_path initial_epoch
  the data gives the number of classes, so leave it out: num_classes n_classes n_out nc
  images are decoded once, on every core, so leave it out: workers num_workers n_workers cache
  it is a layer's key, as in `network.fc1.dropout=0.5`: dropout drop drop_rate ps

layer_keys:
  channels: filters out_channels num_filters nf planes units out_features
  units: out_features neurons hidden_size size channels
  kernel: kernel_size ksize ks size
  size: pool_size kernel_size kernel
  stride: strides
  padding: pad
  dilation: dilation_rate
  bias: use_bias
  activation: act act_layer act_cls nonlinearity
  rate: p drop_prob dropout
  epsilon: eps
  init: kernel_initializer
  frozen: trainable freeze requires_grad
  lr: learning_rate
  input: from bottom

layer_types:
  Conv: conv convolution depthwise_conv
  FC: linear dense fully_connected inner_product
  Pooling: pool max_pool max_pooling avg_pool average_pooling adaptive_avg_pool global_average_pooling
  BatchNorm: batch_normalization bn
  LayerNorm: layer_normalization
  Combine: add concat concatenate cat multiply
  Activation: relu leaky_relu gelu silu sigmoid tanh
