# A vision encoder and a decoder, each with its checkpoint's architecture, and a new connector.
defaults:
  - connector: perceiver
  - _self_

family: composed
vision:
  pretrained: null  # such as google/siglip-base-patch16-224
decoder:
  pretrained: null  # such as HuggingFaceTB/SmolLM2-135M-Instruct
