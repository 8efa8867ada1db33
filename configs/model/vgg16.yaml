defaults: [/registered_model_vgg16]
name: vgg16
