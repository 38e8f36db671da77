"""Pretraining: learn to predict every next token of plain text.

    python pretrain.py --config configs/shakespeare.yaml --pretrain.data input.txt

The documents are tokenized and joined into one stream, with EOS between them. The stream is cut
into windows of max_len + 1 tokens. The loop is train_sft.py's, with no token masked out.

In a small model the head is over half of the work. A sampled softmax saves most of that: a step
scores only some candidates, which are its own targets and one in `one_in` of the other tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from llamalet import inputs, pipeline, sampled_softmax
from llamalet.batches import Batch, Example
from llamalet.model import Transformer
from llamalet.run import Run
from llamalet.sampled_softmax import Candidates


def make_example(window: Tensor) -> Example:
    input_ids = window[:-1]
    targets = window[1:]  # the shift: position t is to predict token t + 1
    loss_mask = torch.ones_like(targets, dtype=torch.bool)
    return Example(input_ids, targets, loss_mask)


def token_losses(model: Transformer, batch: Batch, candidates: Candidates | None = None) -> Tensor:
    """-log p of each target token: (N,)."""
    if candidates is None:
        logits = model(batch.input_ids, keep=batch.target_positions)  # (N, vocab_size)
        targets = batch.targets
    else:  # the head is costly, so it scores only some tokens: (N, candidates)
        logits, targets = sampled_softmax.logits_and_targets(model, batch, candidates)
    return F.cross_entropy(logits, targets, reduction="none")


def train(run: Run) -> None:
    dataset = inputs.load_text(run).map(make_example)  # for a new model, learns a tokenizer first
    model = inputs.load_model(run)  # random weights, unless `init` names a model to go on from
    run.prepare(model, dataset)  # moves the model to the device, and makes the optimizer
    one_in = run.config.pretrain.sampled_softmax  # 0 is the usual softmax, over all tokens
    if one_in > 0:
        frequencies = sampled_softmax.token_frequencies(dataset, model.config.vocab_size)

    for examples in run.steps(validate_with=token_losses):  # also logs, saves and resumes
        num_targets = sum(example.num_targets for example in examples)
        candidates = None  # the whole vocabulary
        if one_in > 0:
            candidates = sampled_softmax.pick(examples, frequencies, one_in, run.progress.step)
        for batch in run.micro_batches(examples):
            with run.autocast():
                loss = token_losses(model, batch, candidates).sum() / num_targets
            run.log(loss=loss)
            if model.config.num_experts > 0:
                balance = model.balance_loss(batch.sequence_mask)  # (windows,)
                aux_loss = balance[batch.sequence_ids].sum() / num_targets
                run.log(aux_loss=aux_loss)
                loss = loss + aux_loss
            run.scaler.scale(loss).backward()  # torch's GradScaler; it scales only in fp16
        run.optimizer_step()  # clip_grad_norm_, optimizer.step at this step's rate, zero_grad


if __name__ == "__main__":
    pipeline.main("pretrain", train, __doc__)
