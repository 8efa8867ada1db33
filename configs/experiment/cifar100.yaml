# @package _global_
# Integer training on CIFAR-100, for inference on 4 binary steps: the figure in docs/results.md.
defaults:
  - override /model: fast_cnn
  - override /norm: bn
  - override /data: cifar100
  - override /neuron: ilif

timesteps: 1
precision: fp32 # In bf16, the binary form would round otherwise than training did.
neuron:
  threshold: 0.75
data:
  batch_size: 256
loss:
  label_smoothing: 0.2
optimizer:
  lr: 0.01
  conv_lr_factor: 3.0
  weight_decay: 0.15
  betas: [0.8, 0.99]
trainer:
  epochs: 18
