"""An objective of your own: a focal loss on whole answers, with PaLM's z-loss on the logits.

    export PYTHONPATH=examples
    nemo-vlm-train objective=custom objective._target_=focal_loss.FocalLoss objective.gamma=1
    nemo-vlm-verify objective=custom objective._target_=focal_loss.FocalLoss \
        trainer.devices=2 strategy.context_parallel_size=2

Answers that the model already finds likely count for less, and a long one counts no more than a
short one. A record may have a `weight`.
"""

import torch

from nemo_vlm import Objective


class FocalLoss(Objective):
    losses = ("focal_loss", "z_loss")
    metrics = ("token_accuracy",)
    fields, field_defaults = {"weight": float}, {"weight": 1.0}

    def __init__(self, gamma=2.0, z_weight=1e-4):
        self.gamma, self.z_weight = gamma, z_weight

    def per_token(self, logits, targets):
        return {"log_z": logits.logsumexp(dim=-1), "right": logits.argmax(dim=-1) == targets}

    def sums(self, record, log_probs, log_z, right):
        means = torch.stack([answer.mean() for answer in log_probs])
        doubts = (1 - means.exp()).clamp(min=1e-6)
        return {
            "focal_loss": -record.fields["weight"] * (doubts**self.gamma * means).sum(),
            "z_loss": self.z_weight * torch.cat(log_z).square().sum(),
            "token_accuracy": torch.cat(right).sum(),
        }

    def counts(self, record):
        answers, tokens = len(record.answers), sum(map(len, record.answers))
        weights = record.fields["weight"] * answers
        return {"focal_loss": weights, "z_loss": tokens, "token_accuracy": tokens}
