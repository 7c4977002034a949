import pytest
import torch
import torch.nn.functional as F

from nemo_vlm.nn.product import product


@pytest.mark.parametrize("count", [1, 3, 9])
@pytest.mark.parametrize(("outputs", "threads"), [(12, 4), (7, 2)])
@torch.no_grad()
def test_it_is_torchs_linear(monkeypatch, count, outputs, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    arguments = torch.randn(count, 5), torch.randn(outputs, 5), torch.randn(outputs)
    torch.testing.assert_close(product(*arguments), F.linear(*arguments))
