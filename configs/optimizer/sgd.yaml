defaults: [/registered_optimizer_sgd]
name: sgd
