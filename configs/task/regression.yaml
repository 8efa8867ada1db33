# @package _global_
defaults:
  - /registered_task_regression
  - override /loss: squared_error
task:
  name: regression
