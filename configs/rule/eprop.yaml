defaults: [/registered_rule_eprop]
name: eprop
