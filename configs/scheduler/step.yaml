defaults: [/registered_scheduler_step]
name: step
