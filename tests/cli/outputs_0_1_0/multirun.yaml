hydra:
  run:
    dir: .
  sweep:
    dir: ${sweep_dir}
    subdir: .
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: snn train
    header: 'usage: snn train [-m] [--config-dir FOLDER] [GROUP=OPTION ...] [KEY=VALUE
      ...]


      Train a spiking network. The same run_dir continues a run; -m runs a sweep over
      values such as seed=0,1,2.'
    footer: ''
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: INFO
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.run.dir=.
    - hydra.output_subdir=null
    - hydra.sweep.subdir=.
    - hydra/job_logging=none
    - hydra.mode=MULTIRUN
    task:
    - model=mlp
    - model.width=0.05
    - data.train_limit=100
    - data.test_limit=50
    - data.batch_size=16
    - precision=fp32
    - device=cpu
    - trainer.epochs=1
    - experiment=deployable
    - seed=0
    - sweep_dir="sweep"
  job:
    name: train
    chdir: null
    override_dirname: data.batch_size=16,data.test_limit=50,data.train_limit=100,device=cpu,experiment=deployable,model.width=0.05,model=mlp,precision=fp32,seed=0,sweep_dir="sweep",trainer.epochs=1
    id: ???
    num: ???
    config_name: train
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /home/user
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /home/user/snn/configs
      schema: file
      provider: main
    - path: ''
      schema: snn
      provider: snn
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: deployable
      scheduler: onecycle
      optimizer: muon
      loss: cross_entropy
      encoder: direct
      norm: tdbn
      surrogate: triangle
      neuron: lif
      data: fashion_sample
      model: mlp
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
timesteps: 4
seed: 0
device: cpu
devices: []
precision: fp32
backend: auto
recompute: false
compile: false
cuda_graphs: false
deterministic: false
run_dir: null
sweep_dir: sweep
init_from: null
init_skip: []
data:
  root: data
  batch_size: 16
  val_fraction: 0.05
  split_seed: 0
  train_limit: 100
  test_limit: 50
  crop_padding: 0
  flip: false
  randaugment: 0
  randaugment_magnitude: 9
  cutout: 0
  mixup: 0.0
  cutmix: 0.0
  name: fashion_sample
surrogate:
  sharpness: null
  name: triangle
  scale: 0.3
  width: 1.0
loss:
  rate_penalty: 0.0
  name: cross_entropy
  label_smoothing: 0.1
trainer:
  epochs: 1
  accumulate: 1
  clip_grad_norm: null
  ema_decay: null
  calibration_batches: 0
  train_only: []
  sync_norm: false
  log_every: 20
  checkpoint_minutes: 5
model:
  name: mlp
  width: 0.05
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
  reset: hard
  detach_reset: true
  relative: true
norm:
  name: tdbn
  alpha: 1.0
  threshold: null
  learn_scale: true
  eps: 1.0e-05
  momentum: 0.1
encoder:
  name: direct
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
