# Later entries win: the groups over this file, an experiment over the groups, and the command line over all.
# Each /registered_ entry stands for defaults that the code declares: `snn train --help` shows them all.
# What the data and the model then decide is in snn/config/follow.py.
defaults:
  - /registered_train
  - _self_
  - model: vgg9_bntt
  - norm: bntt
  - loss: cross_entropy
  - task: classification # An option can choose only for the groups before its own.
  - data: fashion_sample
  - neuron: lif
  - surrogate: triangle
  - encoder: direct
  - optimizer: muon
  - scheduler: onecycle
  - rule: bptt
  - experiment: null

timesteps: 4
sweep_dir: checkpoints/sweep-${now:%Y-%m-%d-%H%M%S-%f}
trainer:
  epochs: 10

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
