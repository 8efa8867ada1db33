defaults: [/registered_model_rsnn]
name: rsnn
