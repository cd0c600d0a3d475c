import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import manifold_caution as mc
from tests.zoo import ALL, F64, slope

D = np.arange(1.0, 9)
X = np.linspace(1, 2, 8)


def quartic(x):
    return D @ x**4


def gradient(x):
    return 4 * D * x**3


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("real", [F64, torch.float32])
def test_right_derivatives_and_retractions_pass_on_every_manifold(name, real):
    case = ALL[name]
    x, centre = case.point(real=real), case.point(real=real)

    def fun(y):
        return slope(y - centre, y - centre) ** 2

    assert mc.check_gradient(fun, x, case.manifold).ok
    assert mc.check_hessian(fun, x, case.manifold).ok
    assert mc.check_retraction(x, case.manifold).ok


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("factor", [1, -1, 2, 1.001])
def test_a_gradient_is_judged_at_any_scale(scale, factor):
    check = mc.check_gradient(
        lambda x: scale * quartic(x), X, mc.Sphere(), lambda x: factor * scale * gradient(x)
    )
    assert check.ok == bool(check) == (factor == 1)
    assert check.slope == pytest.approx(2 if factor == 1 else 1, abs=0.1)


def test_a_wrong_hessian_fails_even_if_its_quadratic_form_is_right():
    def check(hessp):
        return mc.check_hessian(quartic, X, mc.Sphere(), gradient, hessp)

    assert check(lambda x, v: 12 * D * x**2 * v).ok
    assert "hessp must return" in str(check(lambda x, v: 11.9 * D * x**2 * v))
    assert not check(lambda x, v: 12 * D * x**2 * v + np.roll(v, 1) - np.roll(v, -1)).ok
    with pytest.raises(ValueError, match="no Hessian to check"):
        check(None)


def test_a_retraction_must_have_the_right_speed_and_stay_on_the_manifold():
    def check(retraction):
        return mc.check_retraction(X, mc.CautiousManifold(mc.Sphere(), retraction=retraction))

    assert check(lambda x, v: (x + v) / (x + v).norm()).ok
    assert check(lambda x, v: (x + 2 * v) / (x + 2 * v).norm()).slope == pytest.approx(1, abs=0.05)
    assert "not on Sphere" in check(lambda x, v: x + v).message


def test_the_plot_shows_the_errors():
    check = mc.check_gradient(quartic, X, mc.Sphere(), gradient)
    figure = check.plot()
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata()[-10:], check.errors[-10:])
    plt.close(figure)


def test_a_gradient_of_half_the_size_is_caught_in_many_float32_dimensions():
    d, x = torch.rand(100_000), torch.randn(100_000)
    assert mc.check_gradient(lambda y: d @ y**2, x, mc.Sphere(), lambda y: 2 * d * y).ok
    assert not mc.check_gradient(lambda y: d @ y**2, x, mc.Sphere(), lambda y: d * y).ok
