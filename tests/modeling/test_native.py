"""Each kernel against plain torch in fp32, at sizes that leave remainders."""

import pytest
import torch
from model_kit import random_groups
from torch.nn import functional

from rlhf_core.modeling.blocks import Blocks
from rlhf_core.modeling.cpu import adam, attention, library, logits, products, rows
from rlhf_core.modeling.spans import lay_out


@pytest.fixture(scope="module", autouse=True, params=["this processor", "portable"])
def build(request):
    assert library.build_error() is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "has_matrix_unit", lambda: False)
        if request.param == "portable":
            patch.setattr(library, "FLAGS", [*library.FLAGS, "-U__AVX512BF16__"])
            for name, kernel in library._build().items():
                patch.setitem(library.kernels, name, kernel)
        yield


def numbers(*shapes, mean=0.0):
    chance = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=chance).add(mean).bfloat16() for shape in shapes]


def results(function, inputs, dtype=torch.bfloat16):
    """The output, and the gradient of each input."""
    inputs = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
    out = function(*inputs)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))


def assert_follows(ours, exact, inputs, tolerance=0.01):
    """Also, that the number of threads changes no bit."""
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(results(ours, inputs))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*found, atol=0, rtol=0)
    for result, expected in zip(found[0], results(exact, inputs, torch.float32), strict=True):
        torch.testing.assert_close(result.float(), expected, atol=tolerance * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize(
    "count, depth, columns", [(1, 1, 1), (7, 33, 65), (131, 64, 17), (70, 2051, 1100), (2051, 5, 3), (3, 40, 4099)]
)
def test_a_linear_layer(count, depth, columns):
    assert_follows(products.Linear.apply, functional.linear, numbers((1, count, depth), (columns, depth), (columns,)))


def test_a_row_of_a_product_does_not_depend_on_the_others():
    x, weight = numbers((75, 33), (33, 70))
    x[1:74] = torch.nan
    together = products.PackedMatrix(weight).multiply(x)
    assert together[1:74].isnan().all()
    assert torch.equal(together[[0, 74]], products.PackedMatrix(weight).multiply(x[[0, 74]]))


@pytest.mark.parametrize("shape", [(1, 5, 32), (1, 300, 3, 27)])
def test_the_norm(shape):
    x, weight = numbers(shape, shape[-1:], mean=1)
    inputs = x * 2**-10, weight  # so that epsilon counts
    assert_follows(
        lambda *a: rows.Normalise.apply(*a, 1e-6), lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6), inputs
    )


@pytest.mark.parametrize("dim", [8, 70])
def test_rotary_positions(dim):
    x, angles = numbers((2, 50, 3, dim), (2, 50, dim // 2))
    cos, sin = (part.repeat(1, 1, 2) for part in (angles.cos(), angles.sin()))

    def exact(x):
        return x * cos[:, :, None] + torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1) * sin[:, :, None]

    assert_follows(lambda x: rows.Rotate.apply(x, cos, sin), exact, [x])


@pytest.mark.parametrize("spread", [1, 100])
def test_the_gate(spread):
    opening, up = numbers((301, 77), (301, 77))
    assert_follows(rows.SwiGluGate.apply, lambda opening, up: functional.silu(opening) * up, [opening * spread, up])


@pytest.mark.parametrize("window", [None, 6, 100])
@pytest.mark.parametrize("heads, key_heads, dim", [(4, 4, 8), (6, 2, 70)])
def test_attention_over_a_pack(heads, key_heads, dim, window):
    _, spans = lay_out(random_groups((3, 1), (0, 2, 9), (70, 80, 131, 1), (64, 64), shared=10))
    positions = torch.tensor([len(span.context) + at for span in spans for at in range(len(span.tokens))])
    inputs = numbers(*((1, count, len(positions), dim) for count in (heads, key_heads, key_heads)))
    ours, exact = attention.CpuAttention(spans), Blocks(spans, positions)
    assert_follows(lambda *x: ours.attend(*x, 0.2, window), lambda *x: exact.attend(*x, 0.2, window), inputs)


@pytest.mark.parametrize("heads, key_heads, dim", [(2, 2, 8), (6, 2, 70), (71, 1, 16)])
def test_attention_to_a_cache_reads_only_each_rows_own_slots(heads, key_heads, dim):
    q, k, v, *cache = numbers((3, heads, 1, dim), *[(3, key_heads, 1, dim)] * 2, *[(3, key_heads, 150, dim)] * 2)
    starts = [4, 70, 140]
    for part in cache:
        for row, start in enumerate(starts):
            part[row, :, :start] = part[row, :, 140:] = torch.nan
    out = attention.attend_cached(q, k, v, cache, torch.tensor([0, 70, 140]), range(4, 141), None)
    assert torch.equal(cache[0][:, :, 140:141], k) and torch.equal(cache[1][:, :, 140:141], v)
    for row, start in enumerate(starts):
        seen = (part[row, :, start:141].float() for part in cache)
        exact = functional.scaled_dot_product_attention(q[row].float(), *seen, enable_gqa=True)
        torch.testing.assert_close(out[row].float(), exact.transpose(0, 1), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("has_matrix_unit", [False, True])
@pytest.mark.parametrize("chunk", [7, 100])
def test_log_probs(chunk, has_matrix_unit, monkeypatch):
    monkeypatch.setattr(logits, "CHUNK_ELEMENTS", chunk * 291)
    monkeypatch.setattr(products, "has_matrix_unit", lambda: has_matrix_unit)
    (hidden, *rest), targets = numbers((30, 24), (291, 24), (291,)), torch.arange(0, 300, 10)

    def exact(*inputs):
        return (functional.linear(*inputs) * 1.5).log_softmax(-1)[range(30), targets]

    assert_follows(lambda *x: logits.TokenLogProbs.apply(*x, targets, 1.5), exact, [hidden / 4, *rest], 0.02)


def test_no_tokens_give_zero_gradients_and_an_unknown_token_is_an_error():
    hidden, weight = numbers((1, 24), (50, 24))
    nothing = torch.zeros(0, dtype=torch.long)
    _, _, grad = results(lambda *x: logits.TokenLogProbs.apply(*x, None, nothing, 1.0), [hidden[:0], weight])
    assert not grad.any()
    with pytest.raises(IndexError, match="vocabulary of 50"):
        logits.TokenLogProbs.apply(hidden, weight, None, torch.tensor([50]), 1.0)


def test_adamw_and_the_gradients_norm():
    weight, *gradients = numbers(*[(40_003,)] * 4)
    exact, state = weight.float(), [weight.float(), torch.zeros(len(weight)), torch.zeros(len(weight))]
    optimiser = torch.optim.AdamW([exact], 0.01, (0.9, 0.95), eps=0.01, weight_decay=0.5)
    for step, gradient in enumerate(gradients, start=1):
        exact.grad = gradient.float() / 3
        optimiser.step()
        adam.update([weight, gradient, *state], optimiser.param_groups[0], step, 3.0)
    torch.testing.assert_close(state, [exact, *map(optimiser.state[exact].get, ("exp_avg", "exp_avg_sq"))])
    assert torch.equal(weight, state[0].bfloat16())
    assert adam.norm(gradients) == pytest.approx(torch.cat(gradients).double().norm().item(), rel=1e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_the_results(bad):
    x, weight, keys = numbers((2, 24), (50, 24), (1, 1, 2, 24))
    x[1, 3] = bad
    _, spans = lay_out(random_groups((1, 1)))
    outputs = [
        logits.TokenLogProbs.apply(x, weight, None, torch.tensor([0, 0]), 1.0)[:, None],
        attention.CpuAttention(spans).attend(x[None, None], keys, keys, None, None)[0, :, 0],
        rows.normalise(x, weight[0], 1e-6),
        rows.gate(x, torch.ones_like(x)),
    ]
    assert [out.isfinite().all(1).tolist() for out in outputs] == [[True, False]] * 4
    assert not torch.tensor(adam.norm([x])).isfinite()


def test_a_tensor_of_the_wrong_kind_is_refused():
    (x,) = numbers((4, 4))
    for wrong in (x.float(), x.T):
        with pytest.raises(TypeError, match="Argument 0 of gate"):
            rows.gate(wrong, x)
