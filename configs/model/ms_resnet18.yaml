defaults: [/registered_model_ms_resnet18]
name: ms_resnet18
