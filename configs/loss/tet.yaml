defaults: [/registered_loss_tet]
name: tet
label_smoothing: 0.1
