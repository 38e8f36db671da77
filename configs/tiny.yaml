tokenizer:
  vocab_size: 1024
model:
  hidden_size: 128
  num_hidden_layers: 3
  num_attention_heads: 4
  num_key_value_heads: 2
pretrain:
  data: data/builtin/stories.jsonl
  val_data: data/builtin/stories_val.jsonl
  max_len: 256
  batch_size: 8
  steps: 800
  val_every: 100
  sample_tokens: 40
sft:
  data: data/builtin/chats.jsonl
  val_data: data/builtin/chats_val.jsonl
  batch_size: 16
  steps: 350
  lr: 3e-3
dpo:
  data: data/builtin/pairs.jsonl
  val_data: data/builtin/pairs_val.jsonl
  batch_size: 16
  steps: 60
  lr: 2e-4
  nll_weight: 0.5
