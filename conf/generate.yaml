defaults:
  - _self_
  - inference

prompt: null  # null is the run's data.prompt
system: null  # null is the run's data.system
image: null  # a file, or a list of them
video: null
out: null  # a JSON Lines file for the answers to all of data.val
