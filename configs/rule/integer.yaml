# @package _global_
defaults:
  - /registered_rule_integer
  - override /neuron: precharged_if
rule:
  name: integer
