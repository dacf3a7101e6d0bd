"""A mixture-of-experts layer inside `torch.cuda.graph`. Each expert has room for so many tokens, and drops the rest."""

import torch

import poolalgo.torch as pt


def layer(x, router, experts, k, room):
    """`x` is (tokens, width), `router` (width, experts) and `experts` (experts, width, width)."""
    count, width, _ = experts.shape
    scores, chosen = pt.top_k(x @ router, k)
    tokens = torch.arange(len(x), device=x.device).repeat_interleave(k)
    # The sort is stable, so each expert gets its tokens in their order.
    chosen, (tokens, weights) = pt.sort_by_key(chosen.flatten(), (tokens, scores.softmax(-1).flatten()))
    places = pt.scan_by_key(chosen, torch.ones_like(chosen), exclusive=True)
    tokens, slots, weights = pt.select((tokens, chosen * room + places, weights), places < room)

    inputs = pt.scatter(pt.gather(x, tokens), slots, out=x.new_zeros(count * room, width), op="sum")
    outputs = pt.gather((inputs.view(count, room, width) @ experts).tanh().view(-1, width), slots)
    return pt.scatter(outputs.data * weights.data[:, None], tokens, out=torch.zeros_like(x), op="sum")


def captured(x, *rest):
    """What runs the layer on new tokens, as one launch."""
    layer(x, *rest)  # cuBLAS cannot start inside a capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(x, *rest)

    def step(tokens):
        x.copy_(tokens)
        graph.replay()
        return result

    return step


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x, model = torch.randn(4096, 64), (torch.randn(64, 256), torch.randn(256, 64, 64) / 8, 8, 160)
    result = captured(x.clone(), *model)(x) if x.is_cuda else layer(x, *model)
    print(f"{len(x)} tokens, with a mean output of {result.abs().mean():.3f}")
