defaults: [/registered_model_mlp]
name: mlp
