# Learns the distributions of a frozen model with the same vocabulary, which objective.teacher names.
type: distill
