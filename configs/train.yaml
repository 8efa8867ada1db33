# Later entries win: the groups over this file, an experiment over the groups, and the command line over all.
defaults:
  - _self_
  - model: vgg9_bntt
  - data: fashion_sample
  - neuron: lif
  - surrogate: triangle
  - norm: bntt
  - encoder: direct
  - loss: cross_entropy
  - optimizer: muon
  - scheduler: onecycle
  - experiment: null

timesteps: 4
seed: 0
device: auto # cpu, cuda, cuda:1
devices: [] # the GPUs that the cells of a parallel sweep share out
precision: auto # fp32, bf16, fp16
backend: auto # reference, cpu, triton
recompute: false # keep only bit-packed spikes for backward
compile: false
cuda_graphs: false # with compile
deterministic: false
run_dir: null # a new folder under checkpoints/
sweep_dir: checkpoints/sweep-${now:%Y-%m-%d-%H%M%S-%f}
init_from: null
init_skip: [] # what init_from leaves out, such as [fc2]

data:
  root: data
  batch_size: 64
  val_fraction: 0.05
  split_seed: 0
  train_limit: null
  test_limit: null
  crop_padding: 0
  flip: false
  randaugment: 0 # operations for each image; 2 is usual
  randaugment_magnitude: 9 # 0 to 30
  cutout: 0 # the side of a blanked square, in pixels
  mixup: 0.0 # alpha; 0.2 is usual
  cutmix: 0.0 # alpha; 1.0 is usual

surrogate:
  sharpness: null # such as [1, 4]: the factors in the first and the last epoch

loss:
  rate_penalty: 0.0

trainer:
  epochs: 10
  accumulate: 1 # batches for each update
  clip_grad_norm: null
  ema_decay: null # such as 0.999, to score an average of the weights
  calibration_batches: 0 # such as 16, to measure the norms' statistics anew before each validation
  train_only: [] # such as [threshold]
  sync_norm: false # norm statistics over all processes
  log_every: 20 # steps
  checkpoint_minutes: 5

hydra:
  sweep:
    dir: ${sweep_dir}
  job:
    name: train
  help:
    app_name: snn train
    header: |-
      usage: snn train [-m] [--config-dir FOLDER] [GROUP=OPTION ...] [KEY=VALUE ...]

      Train a spiking network. The same run_dir continues a run; -m runs a sweep over values such as seed=0,1,2.
    footer: ""
