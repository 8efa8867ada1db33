defaults: [/registered_model_qkformer]
name: qkformer
