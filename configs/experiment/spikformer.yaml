# @package _global_
# Spikformer with its paper's neuron, norm and surrogate, which then go with any other model too.
defaults:
  - override /model: spikformer
  - override /norm: bn
  - override /neuron: plif
  - override /surrogate: sigmoid

neuron:
  learn_leak: false
  learn_threshold: false
  inclusive: true
  relative: false
