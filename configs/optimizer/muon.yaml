name: muon
lr: 2.0e-3
threshold_lr: null # the same as lr
weight_decay: 0.05
decay_norm_scales: false
betas: [0.9, 0.999]
eps: 1.0e-8
conv_lr_factor: 5.0 # the convolutions train at this many times lr
