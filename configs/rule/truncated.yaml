defaults: [/registered_rule_truncated]
name: truncated
