# SmolVLM's: each square of patches through one linear layer.
type: pixel_shuffle
merge_size: 2
