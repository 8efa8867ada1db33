defaults: [/registered_task_segmentation]
name: segmentation
