defaults: [/registered_model_sew_resnet18]
name: sew_resnet18
