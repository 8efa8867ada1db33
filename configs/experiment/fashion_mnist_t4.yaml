# @package _global_
# The recipe of cifar10_t4 at half width on FashionMNIST: the figure in docs/results.md.
defaults:
  - cifar10_t4
  - override /data: fashion_mnist

model:
  width: 0.5
data:
  crop_padding: 1
trainer:
  epochs: 43
