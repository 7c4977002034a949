import resource

import pytest
import torch
import torch.nn.functional as F

from nemo_vlm.nn.matmul import linear
from nemo_vlm.parallel.device import onednn


@pytest.mark.parametrize("count", [1, 3, 9])
@pytest.mark.parametrize(("outputs", "threads"), [(12, 4), (7, 2)])
@torch.no_grad()
def test_linear_matches_torch(monkeypatch, count, outputs, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    arguments = torch.randn(count, 5), torch.randn(outputs, 5), torch.randn(outputs)
    torch.testing.assert_close(linear(*arguments), F.linear(*arguments))


@pytest.mark.parametrize("is_hooked", [False, True])
def test_weight_gradient_goes_to_main_grad_unless_the_weight_is_hooked(is_hooked):
    rows, weight = torch.randn(3, 5), torch.randn(7, 5, requires_grad=True)
    weight.main_grad, seen = torch.zeros(7, 5), []
    if is_hooked:
        weight.register_hook(seen.append)
    linear(rows, weight).sum().backward()
    torch.testing.assert_close(seen[0] if is_hooked else weight.main_grad, rows.sum(0).expand(7, 5))
    assert (weight.grad is None) == bool(weight.main_grad.any()) == (not is_hooked)


@pytest.fixture
def on_amd(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch has no oneDNN")
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)


def onednn_calls(profile):
    return sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())


@pytest.mark.parametrize("weight_is", ["frozen", "trained", "in DDP"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_onednn_gives_the_results_and_gradients_of_float64(on_amd, weight_is, has_bias):
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in [(301, 259), (263, 259), (263,)][: 2 + has_bias]]
    exact = [tensor.double().requires_grad_() for tensor in ours]
    weight, gradient = ours[1], torch.randn(301, 526)[:, ::2]
    for tensor in ours:
        tensor.requires_grad_(tensor is not weight or weight_is != "frozen")
    if weight_is == "in DDP":
        weight.main_grad = torch.ones_like(weight)
    with torch.profiler.profile() as profile:
        (result := linear(*ours)).backward(gradient)
    (expected := F.linear(*exact)).backward(gradient.double())

    assert onednn_calls(profile) == (2 if weight_is == "frozen" else 3)
    if weight_is == "in DDP":
        weight.grad = weight.main_grad - 1
    pairs = [(a.grad, b.grad) for a, b in zip(ours, exact, strict=True) if a.requires_grad]
    for actual, wanted in [(result, expected), *pairs]:
        assert (actual - wanted).norm() < 1e-6 * wanted.norm()


@torch.no_grad()
def test_onednn_leaves_autocast_to_torch(on_amd):
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(torch.ones(16, 512), torch.ones(512, 512)).dtype == torch.bfloat16


@torch.no_grad()
def test_onednn_adds_a_strided_bias(on_amd):
    rows, weight, bias = torch.zeros(16, 512), torch.ones(512, 512), torch.arange(1024.0)[::2]
    assert torch.equal(linear(rows, weight, bias), bias.expand(16, -1))


@pytest.mark.parametrize("reason", [None, "torch's switch", "RLIMIT_DATA", "RLIMIT_AS"])
@torch.no_grad()
def test_onednn_is_not_used_if_it_is_off_or_memory_is_limited(on_amd, monkeypatch, reason):
    limits = {getattr(resource, reason or "", None): 2**40}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, -1), -1))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", reason != "torch's switch")
    with torch.profiler.profile() as profile:
        linear(torch.ones(16, 512), torch.ones(512, 512))
    assert onednn_calls(profile) == (0 if reason else 1)


def test_changing_a_weight_before_the_backward_pass_is_an_error(on_amd):
    weight = torch.ones(512, 512)
    result = linear(torch.ones(16, 512, requires_grad=True), weight)
    weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("vendor", "capability", "expected"),
    [
        ("AuthenticAMD", "AVX512", True),
        ("AuthenticAMD", "AVX2", False),
        ("GenuineIntel", "AVX512", False),
    ],
)
def test_onednn_is_chosen_on_amd_with_avx512(monkeypatch, vendor, capability, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(onednn.Path, "read_text", lambda _: f"vendor_id\t: {vendor}\n")
    assert onednn.is_faster.__wrapped__() == expected
