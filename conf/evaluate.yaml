defaults:
  - _self_
  - inference
