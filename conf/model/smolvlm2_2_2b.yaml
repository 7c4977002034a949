family: smolvlm2
pretrained: HuggingFaceTB/SmolVLM2-2.2B-Instruct
vision:
  num_layers: 27
  hidden_size: 1152
  ffn_hidden_size: 4304
  num_attention_heads: 16
  image_size: 384
  patch_size: 14
  position_table_size: 27
connector:
  merge_size: 3
decoder:
  num_layers: 24
  hidden_size: 2048
  ffn_hidden_size: 8192
  num_attention_heads: 32
  num_query_groups: 32
  vocab_size: 49280
  rotary_base: 130000.0
  share_embeddings_and_output_weights: false
tiled_image_size: 1536
