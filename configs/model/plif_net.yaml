defaults: [/registered_model_plif_net]
name: plif_net
