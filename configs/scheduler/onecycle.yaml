defaults: [/registered_scheduler_onecycle]
name: onecycle
