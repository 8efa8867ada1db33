name: rate
