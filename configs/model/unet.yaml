defaults: [/registered_model_unet]
name: unet
