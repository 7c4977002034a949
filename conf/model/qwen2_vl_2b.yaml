family: qwen2_vl
pretrained: Qwen/Qwen2-VL-2B-Instruct
vision:
  num_layers: 32
  hidden_size: 1280
  ffn_hidden_size: 5120
decoder:
  num_layers: 28
  hidden_size: 1536
  ffn_hidden_size: 8960
  num_attention_heads: 12
  num_query_groups: 2
  vocab_size: 151936
  share_embeddings_and_output_weights: true
