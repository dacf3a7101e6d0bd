"""What the tests of loops share."""

import poolalgo as pa


def add(x, amount, **options):
    return pa.transform(lambda x: x + amount, x, **options)


def bump(x, amount=1):
    add(x, amount, out=x)


def number(x, **options):
    return pa.to_host(x, **options).item()


def counters(n):
    return [pa.zeros((), "i8") for _ in range(n)]


def is_multiple(t, of):
    return pa.transform(lambda t: t % of == 0, t)


def eagerly(step, times):
    for _ in range(times):
        step()


def captured(step, times):
    pa.capture(step).replay(times)
