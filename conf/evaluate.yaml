defaults:
  - _self_
  - inference

baseline: null  # a second model to score on the same records, named as model.pretrained is
endpoint: null  # an OpenAI-compatible server to score, such as http://localhost:8000/v1
endpoint_model: null  # the model to ask for; null is the server's only one
endpoint_timeout_seconds: null  # for one request, from sending it to its last byte; null is 300
endpoint_retries: null  # of a request that timed out or failed; null is 5
endpoint_concurrency: null  # how many requests are under way at once; null is 8
