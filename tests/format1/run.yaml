out: run
device: cpu
tokenizer: {vocab_size: 262}
model: {hidden_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_experts: 2, moe_intermediate_size: 8}
pretrain: {data: texts.jsonl, steps: 4, max_len: 48, val_fraction: 0}
sft: {data: pairs.jsonl, steps: 2, lr: 0.03, val_fraction: 0, lora: {r: 2}}
dpo: {data: pairs.jsonl, lr: 0.03, val_fraction: 0, lora: {r: 2}}
