# @package _global_
defaults: [/registered_data_tonic]
data:
  name: tonic
  dataset: NMNIST # a class of tonic.datasets
  options: {} # its other arguments, as in +data.options.first_saccade_only=true
  batch_size: 32
timesteps: 10
trainer:
  epochs: 20
