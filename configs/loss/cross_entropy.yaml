defaults: [/registered_loss_cross_entropy]
name: cross_entropy
label_smoothing: 0.1
