defaults: [/registered_loss_mse]
name: mse
