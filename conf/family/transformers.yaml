# A model that transformers runs. Everything else comes from its checkpoint.
model: {}
