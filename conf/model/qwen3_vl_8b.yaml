family: qwen3_vl
pretrained: Qwen/Qwen3-VL-8B-Instruct
vision:
  num_layers: 27
  hidden_size: 1152
  ffn_hidden_size: 4304
  deepstack_layers: [8, 16, 24]
decoder:
  num_layers: 36
  hidden_size: 4096
  ffn_hidden_size: 12288
  num_attention_heads: 32
  num_query_groups: 8
  vocab_size: 151936
  share_embeddings_and_output_weights: false
