# LoRA on a real chat model of 135M parameters, with your data:
#   python train_sft.py --config configs/smollm2.yaml --sft.data chats.jsonl
#   python train_dpo.py --config configs/smollm2.yaml --dpo.data pairs.jsonl
# Needs the network once (270 MB), and 3 GB of memory. On a thousand short instructions, expect val_loss to fall
# to about 0.7 in SFT, and val_accuracy to reach 0.75 or so in DPO. Open-ended answers stay nearer a loss of 2.
init: HuggingFaceTB/SmolLM2-135M-Instruct
sft:
  max_len: 1024
  lr: 3e-4
dpo:
  max_len: 1024
  lr: 5e-5
