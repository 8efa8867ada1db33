# @package _global_
# Diehl and Cook's unsupervised network on MNIST: see docs/tutorial-stdp.md.
defaults:
  - override /model: diehl_cook
  - override /data: mnist
  - override /encoder: normalized_poisson
  - override /scheduler: constant
  - override /rule: competitive

timesteps: 12
precision: fp32
data:
  batch_size: 100
  crop_padding: 0
  flip: false
trainer:
  epochs: 4
