# A model of 34M parameters on the Hub's TinyStories, for one pass over its 470M or so tokens.
# Needs a GPU, the network, and about 5 GB of disk. This recipe has not been run, so there is no figure to expect.
tokenizer:
  vocab_size: 8192
model:
  hidden_size: 512
  num_hidden_layers: 8
  num_attention_heads: 8
  qk_norm: true
pretrain:
  data: hf:roneneldan/TinyStories:train
  val_data: hf:roneneldan/TinyStories:validation
  max_len: 512
  batch_size: 128
  epochs: 1
  lr: 3e-3
  momentum: 0.95
  weight_decay: 0.05
  val_every: 500
  sample_tokens: 80
  sample_prompt: Once upon a time
