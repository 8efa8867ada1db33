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
run_dir: sweep/data.test_limit-20+data.train_limit-100+model-mlp+model.width-0.01+precision-fp32+seed-0
sweep_dir: sweep
init_from: null
init_skip: []
timesteps: 4
model:
  name: mlp
  width: 0.01
  hidden:
  - 512
  - 512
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
  momentum: 0.1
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
  root: data
  batch_size: 32
  val_fraction: 0.05
  split_seed: 0
  train_limit: 100
  test_limit: 20
  crop_padding: 0
  flip: false
  randaugment: 0
  randaugment_magnitude: 9
  cutout: 0
  mixup: 0.0
  cutmix: 0.0
  name: fashion_sample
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
