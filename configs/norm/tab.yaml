defaults: [/registered_norm_tab]
name: tab
