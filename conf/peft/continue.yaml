# Goes on training the adapter of model.pretrained, whose rank, alpha and layers it takes.
new_adapter: false
