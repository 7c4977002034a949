family: qwen3_vl
pretrained: Qwen/Qwen3-VL-4B-Instruct
vision:
  num_layers: 24
  hidden_size: 1024
  ffn_hidden_size: 4096
  deepstack_layers: [5, 11, 17]
decoder:
  num_layers: 36
  hidden_size: 2560
  ffn_hidden_size: 9728
  num_attention_heads: 32
  num_query_groups: 8
  vocab_size: 151936
  share_embeddings_and_output_weights: true
