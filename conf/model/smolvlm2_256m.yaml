family: smolvlm2
pretrained: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
vision:
  num_layers: 12
  hidden_size: 768
  ffn_hidden_size: 3072
  num_attention_heads: 12
decoder:
  num_layers: 30
  hidden_size: 576
  ffn_hidden_size: 1536
  num_attention_heads: 9
  num_query_groups: 3
  vocab_size: 49280
  share_embeddings_and_output_weights: false
