defaults: [/registered_scheduler_linear]
name: linear
