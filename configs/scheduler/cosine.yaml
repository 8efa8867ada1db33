defaults: [/registered_scheduler_cosine]
name: cosine
