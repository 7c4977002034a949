family: qwen2_5_vl
pretrained: Qwen/Qwen2.5-VL-72B-Instruct
vision:
  num_layers: 32
  hidden_size: 1280
  ffn_hidden_size: 3456
decoder:
  num_layers: 80
  hidden_size: 8192
  ffn_hidden_size: 29568
  num_attention_heads: 64
  num_query_groups: 8
  vocab_size: 152064
  share_embeddings_and_output_weights: false
