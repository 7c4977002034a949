defaults:
  - _self_
  - inference

out: null  # a new or empty folder, or an earlier export
merge: true  # false writes a LoRA run's adapter alone, for peft
