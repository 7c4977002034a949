"""Training under Lightning: the strategy, the module, the optimizer and the callbacks."""
