family: smolvlm2
pretrained: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
vision:
  num_layers: 12
  hidden_size: 768
  ffn_hidden_size: 3072
  num_attention_heads: 12
decoder:
  num_layers: 32
  hidden_size: 960
  ffn_hidden_size: 2560
  num_attention_heads: 15
  num_query_groups: 5
  vocab_size: 49280
  share_embeddings_and_output_weights: false
