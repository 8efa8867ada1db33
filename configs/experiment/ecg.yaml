# @package _global_
# A label for each of the 1,300 steps of an electrocardiogram: two recurrent layers of SE-adLIF neurons.
defaults:
  - override /model: rsnn
  - override /data: qtdb
  - override /neuron: se_adlif
  - override /surrogate: superspike
  - override /norm: none
  - override /optimizer: adamw
  - override /task: per_step

model:
  hidden: [64, 64]
  dropout: 0.1
  bias: true
  init_gain: 3
  readout_leak: 0.85
  learn_readout_leak: true
  readout_unit_gain: true
neuron:
  input_gain: 4 # It scales the feedback too: at the default, 10, the gradient can overflow over so many steps.
loss:
  label_smoothing: 0
data:
  batch_size: 32
  val_fraction: 0.1
optimizer:
  lr: 0.02
  weight_decay: 0
trainer:
  epochs: 60
  clip_grad_norm: 1.5
