# @package _global_
# Spoken digits of unequal length, as log-mel frames: two layers of LIF neurons whose synapses learn their delays.
defaults:
  - override /model: delay_mlp
  - override /data: spoken_digits
  - override /surrogate: arctan
  - override /norm: bn
  - override /optimizer: adamw

model:
  hidden: [128, 128]
  dropout: 0.1
  max_delay: 8
  delay_readout: false
neuron:
  leak: 0.5
optimizer:
  lr: 0.005
trainer:
  epochs: 20
