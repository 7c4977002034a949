family: qwen2_vl
pretrained: Qwen/Qwen2-VL-7B-Instruct
vision:
  num_layers: 32
  hidden_size: 1280
  ffn_hidden_size: 5120
decoder:
  num_layers: 28
  hidden_size: 3584
  ffn_hidden_size: 18944
  num_attention_heads: 28
  num_query_groups: 4
  vocab_size: 152064
  share_embeddings_and_output_weights: false
