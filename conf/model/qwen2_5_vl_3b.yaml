family: qwen2_5_vl
pretrained: Qwen/Qwen2.5-VL-3B-Instruct
vision:
  num_layers: 32
  hidden_size: 1280
  ffn_hidden_size: 3420
decoder:
  num_layers: 36
  hidden_size: 2048
  ffn_hidden_size: 11008
  num_attention_heads: 16
  num_query_groups: 2
  vocab_size: 151936
  share_embeddings_and_output_weights: true
