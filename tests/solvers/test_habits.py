"""What users of SciPy and Manopt expect."""

import geoopt
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import torch

import manifold_caution as mc
from tests.zoo import F64, Orthant

D = np.arange(1.0, 7)


def rayleigh(x):
    return D @ x**2


@pytest.mark.parametrize(
    ("method", "ours"), [("L-BFGS-B", "lbfgs"), ("CG", "cg"), ("trust-ncg", "trust-regions")]
)
def test_a_call_written_for_scipy(method, ours, capsys):
    settings = {
        "jac": scipy.optimize.rosen_der,
        "options": {"maxiter": 500, "gtol": 1e-9, "disp": True},
    }
    r = mc.minimize(scipy.optimize.rosen, [-1.2, 1], mc.Euclidean(), method=method, **settings)
    assert "CONVERGED" in capsys.readouterr().out
    assert (r["success"], r["method"], r["x"] is r.x, "nit" in r) == (True, ours, True, True)
    assert np.array_equal(r.jac, scipy.optimize.rosen_der(r.x))
    assert np.linalg.norm(r.jac) <= 1e-9
    with pytest.raises(KeyError):
        r["hess_inv"]


def test_options_win_over_arguments_and_gradients_are_counted():
    calls = []
    jac = lambda x: calls.append(None) or 2 * D * x  # noqa: E731
    r = mc.minimize(rayleigh, np.ones(6), mc.Sphere(), jac=jac, maxiter=99, options={"maxiter": 2})
    assert (r.nit, r.njev) == (2, len(calls))


def test_two_points_take_fewer_evaluations_than_three_until_their_error_matters():
    schemes = ("2-point", "3-point")
    runs = [mc.minimize(rayleigh, np.ones(6), mc.Sphere(), jac=j) for j in schemes]
    assert all(r.success and abs(r.x[1:]).max() < 1e-6 for r in runs)
    runs = [mc.minimize(rayleigh, np.ones(6), mc.Sphere(), jac=j, maxiter=7) for j in schemes]
    assert runs[0].nfev / runs[0].njev < 0.7 * runs[1].nfev / runs[1].njev


@pytest.mark.parametrize("method", [None, "trust-regions"])
def test_riemannian_derivatives_on_the_sphere(method):
    def gradient(x):
        return 2 * (D - rayleigh(x)) * x

    def hessp(x, v):
        image = 2 * (D - rayleigh(x)) * v
        return image - x * (x @ image)

    settings = {"jac": gradient, "hessp": hessp, "riemannian": True}
    r = mc.minimize(rayleigh, np.ones(6), mc.Sphere(), method=method, **settings)
    assert r.success
    assert r.fun == pytest.approx(1)
    np.testing.assert_allclose(r.jac, gradient(r.x), atol=1e-14)
    assert mc.check_gradient(rayleigh, np.ones(6), mc.Sphere(), gradient, riemannian=True).ok


@pytest.mark.parametrize("manifold", [mc.PositiveDefinite(), geoopt.Lorentz(), Orthant()])
def test_riemannian_derivatives_under_a_metric(manifold):
    m = mc.CautiousManifold(manifold)
    x0, target = m.projx(torch.eye(3, dtype=F64) + torch.rand(2, 3, 3, dtype=F64) / 4)

    def cost(x):
        return (x - target).square().sum()

    def gradient(x):
        return m.egrad2rgrad(x, 2 * (x - target))

    dense = mc.hessian(cost, x0, manifold) @ np.eye(9)
    exact = mc.hessian(cost, x0, manifold)

    def hessp(x, v):
        return exact.vector(dense @ m.at(x).coordinates(v).ravel().numpy())

    given = mc.hessian(cost, x0, manifold, jac=gradient, hessp=hessp, riemannian=True)
    np.testing.assert_allclose(given @ np.eye(9), dense, atol=1e-7)
    r = mc.minimize(cost, x0, manifold, jac=gradient, riemannian=True)
    assert r.success
    torch.testing.assert_close(r.x, target)


@pytest.mark.parametrize("source", ["autograd", "hessp", "jac"])
def test_the_hessians_spectrum_at_a_saddle(source):
    x, given = np.eye(6)[2], {"jac": lambda x: 2 * D * x}
    if source == "autograd":
        h = mc.hessian(lambda x: torch.tensor(D) @ x**2, torch.tensor(x), mc.Sphere())
    else:
        given |= {"hessp": lambda x, v: 2 * D * v} if source == "hessp" else {}
        h = mc.hessian(rayleigh, x, mc.Sphere(), **given)
    np.testing.assert_allclose(np.linalg.eigvalsh(h @ np.eye(6)), 2 * (D - 3), atol=1e-8)
    (value,), vectors = scipy.sparse.linalg.eigsh(h, 1, which="SA")
    assert value == pytest.approx(-4)
    assert abs(h.vector(vectors[:, 0])[0]) == pytest.approx(1)


def test_the_hessian_of_half_a_squared_distance_is_the_identity_at_its_minimum():
    m = mc.PositiveDefinite()
    x = 1e4 * m.random(3, 3, dtype=F64).data
    values = np.linalg.eigvalsh(mc.hessian(lambda y: m.dist2(x, y) / 2, x, m) @ np.eye(9))
    np.testing.assert_allclose(values, [0] * 3 + [1] * 6, atol=1e-6)


def test_zipped_bounds_a_bare_number_and_a_results_items():
    r = mc.minimize(
        lambda x: (x[0] - 3) ** 2, 0.0, mc.Euclidean(), bounds=zip([0], [2], strict=True)
    )
    assert (r.x.tolist(), dict(r.items())["fun"], r.values()[0] is r.x) == ([2], 1, True)
    assert mc.least_squares(lambda x: x[0] - 3, 0).x == pytest.approx([3])


@pytest.mark.parametrize("method", ["sqp", "lbfgs", "least squares"])
def test_jac_is_that_of_the_function_as_it_was_solved(method):
    factor = [1.0]
    if method == "least squares":
        r = mc.least_squares(lambda x: factor[0] * x - 1, [0.0])
    else:
        least = {"type": "ineq", "fun": lambda x: x - 0.5}
        r = mc.minimize(
            lambda x: factor[0] * x @ x, [2.0], mc.Euclidean(), constraints=least, method=method
        )
    factor[0] = 10.0
    assert r.jac.item() == pytest.approx(1, abs=1e-5)


def test_what_sqp_and_least_squares_cannot_use_is_used_elsewhere_or_refused():
    calls, first = [], {"type": "ineq", "fun": lambda x: x[1] - 0.5}
    settings = {
        "constraints": first,
        "options": {"preconditioner": lambda x, v: calls.append(1) or v},
    }
    r = mc.minimize(rayleigh, np.ones(6), mc.Sphere(), **settings)
    assert (r.fun, bool(calls)) == (pytest.approx(1.25), True)
    with pytest.raises(ValueError, match="takes no mask or preconditioner"):
        mc.minimize(
            rayleigh, np.ones(6), mc.Sphere(), constraints=first, method="sqp", mask="tangent"
        )
    with pytest.raises(ValueError, match=r"Unknown option.*'fused'"):
        mc.least_squares(lambda x: x, [1.0], options={"fused": False})
