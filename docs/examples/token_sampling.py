"""Top-k and top-p sampling of a language model's next tokens, with no sort of the vocabulary and no wait."""

import torch

import poolalgo.torch as pt


def next_tokens(logits, random, k, p, temperature=1.0):
    """One for each row of `logits`. `p` is a number, or a tensor with one for each row."""
    best, tokens = pt.top_k(logits, k)
    chances = (best.float() / temperature).softmax(-1)
    drawn = pt.sample(chances * pt.top_p(chances, p), random)
    return tokens.gather(-1, drawn).squeeze(-1)


if __name__ == "__main__":
    random = pt.Random(seed=1)
    logits = 3 * torch.randn(8, 131_072, dtype=torch.bfloat16, device=random.state.device)
    for _ in range(3):
        print(next_tokens(logits, random, k=50, p=0.9).tolist())
