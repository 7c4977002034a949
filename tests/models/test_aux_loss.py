"""The auxiliary loss, against transformers' own formula applied to one layer of one sample."""

import pytest
import torch
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import load_balancing_loss_func

from tests.support.commands import read_metrics
from tests.support.published import tiny_checkpoint
from tests.support.reference import (
    Inputs,
    assert_same_history,
    assert_same_weights,
    load_model,
    mean_loss,
    train,
    train_reference,
    write_examples,
)

pytestmark = pytest.mark.slow
EXPERTS, TOPK, COEFF = 4, 2, 0.7


@pytest.mark.exhaustive
def test_the_aux_loss_matches_a_plain_loop_and_is_logged_separately(tmp_path):
    source = tiny_checkpoint("qwen3_vl_moe", tmp_path / "source")
    examples, data = write_examples(tmp_path / "data", "qwen3_vl_moe")
    model, inputs, logits, logged = load_model(source), Inputs(source), [], []
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    for router in routers:
        router.register_forward_hook(lambda gate, rows, _: logits.append(rows[0] @ gate.weight.T))

    def with_aux_loss(model, batch):
        logits.clear()
        loss = mean_loss(model, batch)
        per_layer = [
            len(scores) * load_balancing_loss_func((scores,), EXPERTS, TOPK) for scores in logits
        ]
        aux_loss = sum(per_layer) / sum(map(len, logits)) / TOPK  # 1 when the load is even
        by_layer = [torch.cat(logits[first :: len(routers)]) for first in range(len(routers))]
        loads = [scores.topk(TOPK).indices.flatten().bincount().float() for scores in by_layer]
        imbalance = sum(load.max() / load.sum() * EXPERTS for load in loads) / len(loads)
        logged.append(pytest.approx((aux_loss.item(), imbalance.item()), rel=1e-4))
        return loss + COEFF * (aux_loss - aux_loss.detach())

    expected = train_reference(model, list(map(inputs.supervised, examples)), with_aux_loss)
    options = "model=auto", f"model.pretrained={source}", f"data.train={data}"
    ours = train(tmp_path / "run", *options, f"model.decoder.moe_aux_loss_coeff={COEFF}")

    assert_same_history(ours, expected)
    assert_same_weights(load_model(tmp_path / "run/hf"), model)
    rows = read_metrics(tmp_path / "run")
    assert [(row["train/moe_aux_loss"], row["train/expert_imbalance"]) for row in rows] == logged

    half = train(
        tmp_path / "half",
        *(*options, f"model.decoder.moe_aux_loss_coeff={100 * COEFF}", "trainer.max_steps=1"),
        *("trainer.precision=16-mixed", "optim.initial_loss_scale=64"),
    )
    full = train(
        tmp_path / "full",
        *(*options, f"model.decoder.moe_aux_loss_coeff={100 * COEFF}", "trainer.max_steps=1"),
    )
    assert half[0] == pytest.approx(full[0], rel=0.05)  # so it has fp16's loss scale too
    assert full[0][1] > 2 * ours[0][1]
