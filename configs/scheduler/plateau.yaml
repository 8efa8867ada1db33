defaults: [/registered_scheduler_plateau]
name: plateau
