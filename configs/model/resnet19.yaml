defaults: [/registered_model_resnet19]
name: resnet19
