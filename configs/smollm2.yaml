init: HuggingFaceTB/SmolLM2-135M-Instruct
sft:
  max_len: 1024
  lr: 3e-4
dpo:
  max_len: 1024
  lr: 5e-5
