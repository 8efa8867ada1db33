# @package _global_
defaults:
  - /registered_data_audio
  - override /model: rsnn
  - override /norm: bn
data:
  name: audio
  batch_size: 32
timesteps: 500 # where data.truncate cuts: 5 s at the default hop
trainer:
  epochs: 20
