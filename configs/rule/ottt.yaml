defaults: [/registered_rule_ottt]
name: ottt
