# A model built from parts has no constants: each part's checkpoint or the user gives them.
model: {}
data:
  global_batch_size: 16
  seq_length: 2048
