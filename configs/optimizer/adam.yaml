defaults: [/registered_optimizer_adam]
name: adam
