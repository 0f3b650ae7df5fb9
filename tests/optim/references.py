"""Muon's iteration as it is published, in double precision."""


def plain_newton_schulz(matrix, steps):
    x = matrix.double() / matrix.double().norm()
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
    return x
