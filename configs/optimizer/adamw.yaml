defaults: [/registered_optimizer_adamw]
name: adamw
