defaults: [/registered_model_vgg9_bntt]
name: vgg9_bntt
