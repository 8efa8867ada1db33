# @package _global_
defaults:
  - /registered_data_spoken_digits
  - override /model: rsnn
  - override /norm: bn
data:
  name: spoken_digits
  batch_size: 32
timesteps: 143 # The longest recording has as many frames at the default hop.
trainer:
  epochs: 20
