defaults: [/registered_model_diehl_cook]
name: diehl_cook
