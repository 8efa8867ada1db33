defaults: [/registered_task_per_step]
name: per_step
