# LLaVA's: each patch through two linear layers.
type: mlp
ffn_hidden_size: null  # the decoder's width
