name: onecycle
warmup: 0.1 # share of the run
