"""A graph network's layer that first merges duplicate edges and their features. It trains with no wait."""

import torch

import poolalgo.torch as pt


def layer(source, target, features, weight, nodes):
    """For each node, the sum of a message along each distinct edge into it."""
    (_, target), merged = pt.group_reduce((source, target), features, "mean")
    messages = (merged.padded(0) @ weight).relu()
    return pt.scatter(messages, target, out=messages.new_zeros(nodes, weight.shape[1]), op="sum")


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        source, target = torch.randint(100, (2, 20_000))
        features, weight = torch.randn(20_000, 16), torch.randn(16, 4, requires_grad=True)
    optimizer = torch.optim.Adam([weight], 0.05)
    for step in range(30):
        loss = (layer(source, target, features, weight, 100) - 10).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 9:
            print(f"step {step + 1}: loss {loss:.1f}")
