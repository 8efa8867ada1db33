# The config of this snn run.
seed: 0
device: cpu
devices: []
precision: fp32
backend: auto
recompute: false
compile: false
cuda_graphs: false
deterministic: false
run_dir: run
sweep_dir: null
init_from: null
init_skip: []
timesteps: 4
model:
  name: vgg9_bntt
  width: 0.047
  dropout: 0.0
  init_gain: null
  readout_leak: 0.0
neuron:
  name: lif
  threshold: 1.0
  learn_threshold: true
  per_channel: false
  min_threshold: 0.01
  leak: 0.95
  learn_leak: false
  reset: soft
  detach_reset: true
  relative: true
surrogate:
  sharpness: null
  name: triangle
  scale: 0.3
  width: 1.0
norm:
  name: bntt
  learn_scale: true
  eps: 0.0001
  momentum: 0.9
encoder:
  name: direct
loss:
  rate_penalty: 0.0
  name: cross_entropy
  label_smoothing: 0.1
optimizer:
  name: muon
  lr: 0.002
  threshold_lr: null
  weight_decay: 0.05
  decay_norm_scales: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  conv_lr_factor: 5.0
scheduler:
  name: onecycle
  warmup: 0.1
data:
  root: images.npz
  batch_size: 8
  val_fraction: 0.25
  split_seed: 0
  train_limit: null
  test_limit: null
  crop_padding: 1
  flip: true
  randaugment: 0
  randaugment_magnitude: 9
  cutout: 0
  mixup: 0.0
  cutmix: 0.0
  name: arrays
  layout: auto
  max_gib: 16.0
trainer:
  epochs: 2
  accumulate: 1
  clip_grad_norm: null
  ema_decay: null
  calibration_batches: 0
  train_only: []
  sync_norm: false
  log_every: 20
  checkpoint_minutes: 5.0
