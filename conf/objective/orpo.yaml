# ORPO: supervised and preference tuning at once, on pairs, with no reference model.
# docs/objectives.md lists the keys.
type: orpo
