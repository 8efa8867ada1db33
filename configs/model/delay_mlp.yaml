defaults: [/registered_model_delay_mlp]
name: delay_mlp
