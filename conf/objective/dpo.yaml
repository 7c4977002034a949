# Preference tuning on pairs of a chosen and a rejected answer. docs/objectives.md has its keys.
type: dpo
