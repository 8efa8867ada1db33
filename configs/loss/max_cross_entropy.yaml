defaults: [/registered_loss_max_cross_entropy]
name: max_cross_entropy
label_smoothing: 0.1
