rank: 16
alpha: 32
dropout: 0.0
parts: [decoder]  # where adapters go: any of vision, connector, decoder
modules: null  # such as [q, v]; docs/training.md lists them. null is all that the parts have
train_in_full: []  # parts; every other base weight is frozen
