"""libcomm.torch.moe and the example's layer against a plain PyTorch layer, on host memory."""

import runpy
from pathlib import Path

import libcomm
import pytest
from test_module import on_ranks

torch = pytest.importorskip("torch")
functions = pytest.importorskip("libcomm.torch.moe")
example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "moe_layer.py"))

EXPERTS, LOCAL, TOP, HIDDEN, WIDTH, COUNTS = 6, 2, 3, 16, 8, (11, 0, 5)
SHAPE = {"experts": EXPERTS, "top_k": TOP, "hidden": HIDDEN, "max_tokens": 11, "dtype": "float32"}


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 2


def parameters():
    return (
        drawn(1, HIDDEN, EXPERTS),
        drawn(2, EXPERTS, HIDDEN, WIDTH),
        drawn(3, EXPERTS, WIDTH, HIDDEN),
    )


def plain_layer(tokens, router, up, down):
    weights, experts = (tokens @ router).softmax(1).topk(TOP)
    inner = torch.einsum("th,tkhw->tkw", tokens, up[experts]).relu()
    return torch.einsum("tk,tkw,tkwh->th", weights, inner, down[experts])


class LayerByRank(example["Layer"]):
    def forward(self, tokens):
        weights, experts = (tokens @ self.router).softmax(1).topk(TOP)
        got = functions.dispatch(self.moe, tokens, experts, weights)
        rows = got.rows.where((got.experts >= 0).any(1, keepdim=True), 0.0)
        inner = torch.einsum("th,tkhw->tkw", rows, self.up[got.experts]).relu()
        outputs = torch.einsum("tk,tkw,tkwh->th", got.weights, inner, self.down[got.experts])
        return functions.combine(self.moe, outputs, got)


def spread_layer(comm, layout):
    alignment = example["ALIGNMENT"] if layout == "expert" else 0
    moe = libcomm.MoE(comm, **SHAPE, layout=layout, alignment=alignment).open()
    router, up, down = parameters()
    layer = example["Layer"] if layout == "expert" else LayerByRank
    return layer(moe, router, up.split(LOCAL)[comm.rank], down.split(LOCAL)[comm.rank])


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", ["expert", "rank"])
def test_results_and_gradients_match_a_plain_layer(layout):
    """Two layers share one MoE, so the backward pass depends on each one's handle."""
    tokens, router, up, down = (t.requires_grad_() for t in (drawn(4, 16, HIDDEN), *parameters()))
    result = plain_layer(plain_layer(tokens, router, up, down), router, up, down)
    (result * drawn(5, 16, HIDDEN)).sum().backward()

    def rank_main(comm):
        def own(tensor, lengths=COUNTS):
            return tensor.detach().split(lengths)[comm.rank]

        layer, batch = spread_layer(comm, layout), own(tokens).requires_grad_()
        got = layer(layer(batch))
        (got * own(drawn(5, 16, HIDDEN))).sum().backward()
        comm.all_reduce(layer.router.grad)
        close(got, own(result))
        close(batch.grad, own(tokens.grad))
        close(layer.router.grad, router.grad)
        close(layer.up.grad, own(up.grad, LOCAL))
        close(layer.down.grad, own(down.grad, LOCAL))

    on_ranks(3, rank_main)


def test_a_small_model_trains_to_the_same_loss():
    def train(forward, trained, own=lambda batch: batch, add_up=lambda tensor: None):
        losses = []
        for step in range(40):
            batch = own(drawn(100 + step, 16, HIDDEN))
            loss = (forward(batch) - batch).square().sum() / 16
            gradients = torch.autograd.grad(loss, trained)
            losses.append(loss.detach())
            add_up(losses[-1]), add_up(gradients[0])
            for parameter, gradient in zip(trained, gradients, strict=True):
                parameter.data -= 0.1 * gradient
        return torch.stack(losses)

    plain = [tensor.requires_grad_() for tensor in parameters()]
    expected = train(lambda batch: plain_layer(batch, *plain), plain)
    assert expected[-5:].mean() < 0.7 * expected[:5].mean()

    def rank_main(comm):
        layer = spread_layer(comm, "expert")
        trained = list(layer.parameters())
        close(
            train(layer, trained, lambda t: t.split(COUNTS)[comm.rank], comm.all_reduce), expected
        )

    on_ranks(3, rank_main)
