name: tdbn
alpha: 1.0
threshold: null # the neuron's initial one
learn_scale: true
eps: 1.0e-5
momentum: 0.1
