defaults:
  - _self_
  - train

report: null  # a JSON file for the findings
page: null  # an HTML file of samples as the model will see them; null is check-data.html in run_dir
page_samples: 24
