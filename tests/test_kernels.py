import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import dblquad, quad

from gpukde.kernels import KERNELS, equivalent_width, log_mass, log_roughness, second_moment, self_convolution

each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def on_line(kernel):
    return lambda t: float(kernel(np.abs(np.asarray(t, dtype=float)))) / math.exp(log_mass(kernel, 1))


def integral(function, *breaks):
    return quad(function, -12, 12, points=[-1, 0, 1, *breaks], limit=200)[0]


@each_kernel
def test_each_kernel_meets_bochners_conditions(kernel):
    density, t = on_line(kernel), np.linspace(0, 50, 501)
    values = np.array([density(x) for x in t])

    assert values.min() >= 0 and values.max() == density(0) <= 1
    assert [density(-x) for x in t] == values.tolist()
    assert integral(density) == pytest.approx(1)
    assert (t * values)[-100:].max() < 1e-300


@each_kernel
def test_the_constants_are_their_integrals(kernel):
    density = on_line(kernel)

    assert math.exp(log_roughness(kernel, 1)) == pytest.approx(integral(lambda t: density(t) ** 2))
    assert second_moment(kernel, 1) == pytest.approx(integral(lambda t: t * t * density(t)))


@each_kernel
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_the_constants_hold_under_every_norm(kernel, p):
    step = 0.002 if kernel.compact else 0.016
    axis = (np.arange(500) + 0.5) * step
    x, y = np.meshgrid(axis, axis * 1.0007)
    weights = kernel(np.linalg.norm([x, y], p, axis=0)) * 4 * step**2 * 1.0007 / math.exp(log_mass(kernel, 2, p))

    assert_allclose([weights.sum(), (x * x * weights).sum()], [1, second_moment(kernel, 2, p)], rtol=5e-3)


def test_the_epanechnikov_kernel_needs_the_textbook_width():
    assert equivalent_width(KERNELS["epanechnikov"], 1) == pytest.approx((30 * math.sqrt(math.pi)) ** 0.2)


def convolved(kernel, d, t):
    parts = self_convolution(kernel, d)
    return sum(part.height * float(part.profile(np.array(t / part.width))) for part in parts) * math.exp(
        log_roughness(kernel, d)
    )


@each_kernel
@pytest.mark.parametrize("t", [0.0, 0.3, 1.0, 1.7, 2.5])
def test_the_self_convolution_on_a_line(kernel, t):
    density = on_line(kernel)

    assert convolved(kernel, 1, t) == pytest.approx(
        integral(lambda x: density(x) * density(x - t), t - 1, t, t + 1), abs=1e-12
    )


@pytest.mark.parametrize("t", [0.01, 0.6, 1.3, 1.99])
def test_the_tabled_self_convolution_is_the_overlap_of_two_balls(t):
    lens = math.pi * (4 + t) * (2 - t) ** 2 / 12

    assert convolved(KERNELS["rectangular"], 3, t) == pytest.approx(lens / (4 * math.pi / 3) ** 2, rel=1e-8)


def test_the_tabled_self_convolution_of_a_cone():
    def product(angle, r):
        return (
            2
            * r
            * (1 - r)
            * max(0, 1 - math.hypot(r * math.cos(angle) - 0.7, r * math.sin(angle)))
            * (3 / math.pi) ** 2
        )

    assert convolved(KERNELS["triangular"], 2, 0.7) == pytest.approx(
        dblquad(product, 0, 1, 0, math.pi, epsabs=1e-8)[0], rel=1e-6
    )
