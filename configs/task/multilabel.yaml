# @package _global_
defaults:
  - /registered_task_multilabel
  - override /loss: binary_cross_entropy
task:
  name: multilabel
