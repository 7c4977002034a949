family: qwen3_vl
pretrained: Qwen/Qwen3-VL-2B-Instruct
vision:
  num_layers: 24
  hidden_size: 1024
  ffn_hidden_size: 4096
  deepstack_layers: [5, 11, 17]
decoder:
  num_layers: 28
  hidden_size: 2048
  ffn_hidden_size: 6144
  num_attention_heads: 16
  num_query_groups: 8
  vocab_size: 151936
  share_embeddings_and_output_weights: true
