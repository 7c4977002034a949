# KTO: preference tuning on single answers that are labelled good or bad. docs/objectives.md lists the keys.
type: kto
