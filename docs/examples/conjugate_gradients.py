"""Heat flow by implicit steps. Each solves a sparse system, in an inner loop that ends on its residual.

The whole run is one launch, however many iterations each step takes. Runs on the host too.
"""

import numpy as np

import poolalgo as pa

TOLERANCE, MAX_ITERATIONS = 1e-10, 500


def dot(a, b):
    return pa.reduce(pa.transform(lambda a, b: a * b, a, b))


def solve(multiply, b):
    """`x` with `multiply(x) = b`, and the iterations that it took."""
    x, residual, direction = pa.zeros(b.shape), pa.copy(b), pa.copy(b)
    error = dot(b, b)
    goal, is_open = pa.transform(lambda error: (error * TOLERANCE**2, error > 0), error)

    def iterate():
        product = multiply(direction)
        curvature = dot(direction, product)

        def advance(x, r, d, p):
            r = r - p * error / curvature
            return x + d * error / curvature, r, r * r

        squares = pa.empty(b.shape)
        pa.transform(advance, x, residual, direction, product, out=(x, residual, squares))
        new_error = pa.reduce(squares)
        pa.transform(lambda r, d: r + d * new_error / error, residual, direction, out=direction)
        pa.transform(lambda new: (new, new > goal), new_error, out=(error, is_open))

    iterations = pa.repeat(iterate, MAX_ITERATIONS, while_nonzero=is_open)
    pa.require(pa.transform(lambda is_open: ~is_open, is_open), "the solve did not converge")
    return x, iterations


def build(matrix, start, steps):
    """Returns a function that queues the steps, and returns a Future of the heat and of each step's iterations."""
    values, columns, offsets = map(pa.asarray, matrix)
    log = pa.Vector(steps, "i8")

    def multiply(x):
        return pa.reduce(pa.transform(lambda a, x: a * x, values, pa.gather(x, columns)), segments=offsets)

    def step(heat):
        heat, iterations = solve(multiply, heat)
        log.append(iterations)
        return heat

    loop = pa.capture(step, carry=pa.copy(start))

    def run():
        log.clear()
        loop.replay(steps)
        return pa.fetch((loop.result, log))

    return run


def diffusion(side, rate):
    """One implicit step on a square with cold edges, as compressed rows: values, columns and offsets."""
    row, column = np.divmod(np.arange(side * side)[:, None], side)
    row, column = row + np.array([-1, 0, 0, 0, 1]), column + np.array([0, -1, 0, 1, 0])
    inside = (row >= 0) & (row < side) & (column >= 0) & (column < side)
    values = np.broadcast_to([-rate, -rate, 1 + 4 * rate, -rate, -rate], inside.shape)
    return values[inside], (row * side + column)[inside], np.concatenate([[0], inside.sum(axis=1).cumsum()])


def main():
    with pa.configure("64MiB"):
        heat, iterations = build(diffusion(32, rate=2.0), np.ones(32 * 32), steps=5)().result()
    print(f"{heat.mean():.0%} of the heat is left; the solves took {iterations.tolist()} iterations")


if __name__ == "__main__":
    main()
