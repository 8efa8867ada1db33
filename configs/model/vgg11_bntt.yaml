defaults: [/registered_model_vgg11_bntt]
name: vgg11_bntt
