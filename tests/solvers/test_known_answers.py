import geoopt
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
import torch
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.problems import max_cut, quadratic, thomson
from tests.zoo import ALL, F64, METHODS, slope

every_method = pytest.mark.parametrize("method", METHODS)


def with_spectrum(values, dtype=F64):
    basis = mc.Stiefel().random(len(values), len(values), dtype=dtype)
    return basis * torch.as_tensor(values) @ basis.mH, basis.data


@every_method
def test_ordered_pca(method):
    c, axes = with_spectrum(range(10, 0, -1))
    weights, x0 = torch.tensor([3, 2, 1]), torch.randn(10, 3, dtype=F64)
    r = mc.minimize(lambda x: -(x * (c @ x) * weights).sum(), x0, mc.Stiefel(), method=method)
    assert r.success
    assert_close((axes[:, :3].T @ r.x).abs(), torch.eye(3, dtype=F64), rtol=0, atol=1e-6)


@every_method
@pytest.mark.parametrize("shape", [(8, 3), (3, 8)])
def test_procrustes(method, shape):
    a = np.random.default_rng(0).standard_normal(shape)
    r = mc.minimize(
        lambda x: (((x - a) ** 2).sum(), 2 * (x - a)),
        np.eye(*shape),
        mc.Stiefel(),
        jac=True,
        method=method,
    )
    assert r.success
    np.testing.assert_allclose(r.x, scipy.linalg.polar(a)[0], atol=1e-6)


@every_method
@pytest.mark.parametrize("dtype", [F64, torch.complex128])
def test_dominant_subspace(method, dtype):
    a, axes = with_spectrum(range(10, 0, -1), dtype)
    r = mc.minimize(
        lambda x: -(x.mH @ a @ x).trace().real,
        torch.randn(10, 3, dtype=dtype),
        mc.Grassmann(),
        method=method,
    )
    assert r.success
    assert mc.Grassmann().dist(r.x, axes[:, :3]) < 1e-6


@every_method
@pytest.mark.parametrize("seed", range(8))  # the free phase makes the last digits matter
def test_complex_eigenproblem_with_a_numpy_gradient(method, seed):
    torch.manual_seed(seed)
    a, axes = (part.numpy() for part in with_spectrum(range(1, 9), torch.complex128))
    r = mc.minimize(
        lambda x: x.conj() @ a @ x,
        np.ones(8, complex),
        mc.Sphere(),
        jac=lambda x: 2 * a @ x,
        method=method,
    )
    assert r.success
    assert abs(np.vdot(r.x, axes[:, 0])) == pytest.approx(1, abs=1e-10)


@pytest.mark.parametrize(
    ("count", "energy", "starts"),
    [
        (12, 49.165253058, 1),
        (32, 412.261274651, 4),
        (50, 1055.182314726, 6),
        (100, 4448.350634331, 60),
    ],
)
def test_thomson_energies(count, energy, starts):
    problems = (thomson(count, seed) for seed in range(starts))
    results = (mc.minimize(p.fun, p.x0, mc.Sphere(), jac=p.jac) for p in problems)
    assert any(r.success and r.fun == pytest.approx(energy, rel=1e-10) for r in results)


def test_lbfgs_reaches_the_certified_max_cut_relaxation_of_g1(data):
    p = max_cut(data, "G1", seed=1)
    r = mc.minimize(p.fun, p.x0, mc.Sphere(), jac=p.jac, method="lbfgs")
    assert r.success
    assert -r.fun == pytest.approx(12083.197655, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "value"), [("jagmesh7", 0.003801596789), ("karate", 0.468525226701)]
)
def test_fiedler_values_on_a_sphere_in_a_subspace(name, value, data):
    laplacian = scipy.sparse.csgraph.laplacian(
        scipy.io.mmread(data / f"matrices/{name}.mtx").tocsr()
    )
    p = quadratic("", "sphere", laplacian, None, seed=0)
    manifold = geoopt.Sphere(complement=torch.ones(len(p.x0), 1, dtype=F64))
    assert mc.minimize(p.fun, p.x0, manifold, jac=p.jac).fun == pytest.approx(value, abs=1e-11)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("method", [None, "momentum", "trust-regions"])
def test_a_point_of_every_manifold_is_recovered(name, method):
    case, target = ALL[name], ALL[name].point()

    def cost(x):
        return slope(case.gap(x, target), case.gap(x, target))

    r = mc.minimize(cost, case.near(target, 0.2), case.manifold, method=method)
    assert r.success
    assert case.gap(r.x, target).abs().max() < 1e-6


@pytest.mark.parametrize("method", ["cg", "bb", "lbfgs", "trust-regions"])
def test_karcher_mean_of_two_matrices_is_their_geometric_mean(method):
    spd = geoopt.SymmetricPositiveDefinite()
    a, b = with_spectrum([0.01, 1, 3, 50])[0], with_spectrum([0.2, 1, 2, 9])[0]
    expected = a.numpy() @ scipy.linalg.sqrtm(np.linalg.solve(a, b))
    r = mc.minimize(
        lambda x: spd.dist(a, x) ** 2 + spd.dist(b, x) ** 2, (a + b) / 2, spd, method=method
    )
    assert r.success
    np.testing.assert_allclose(r.x, expected, atol=1e-6)


@pytest.mark.parametrize("ball", [geoopt.PoincareBall(), geoopt.Lorentz()])
def test_a_hyperbolic_embedding_and_its_scale_as_a_dict(ball):
    i, j = torch.triu_indices(8, 8, 1)
    truth = ball.projx(0.25 * torch.randn(8, 3, dtype=F64))
    distances = 2 * ball.dist(truth[i], truth[j]).detach()

    def stress(z):
        return (z["scale"] * ball.dist(z["points"][i], z["points"][j]) - distances).square().sum()

    x0 = {"scale": torch.tensor(1.5, dtype=F64), "points": truth + 0.03 * torch.randn_like(truth)}
    r = mc.minimize(stress, x0, {"points": ball, "scale": geoopt.Euclidean()})
    assert r.success
    assert r.x["scale"].item() == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_least_squares_with_many_tied_singular_values(dtype):
    a, b = torch.randn(30, 12, dtype=F64), 3 * torch.randn(30, 10, dtype=F64)
    # The unconstrained optimum lies outside the ball, so this is a convex problem.
    reference, m = torch.zeros(12, 10, dtype=F64), mc.SpectralSphere()
    for _ in range(1500):
        u, s, vh = torch.linalg.svd(reference - a.T @ (a @ reference - b) / 80, full_matrices=False)
        reference = u * s.clamp_max(1) @ vh
    r = mc.minimize(
        lambda w: (a.to(dtype) @ w - b.to(dtype)).square().sum(), m.random(12, 10, dtype=dtype), m
    )
    assert r.success
    assert (torch.linalg.svdvals(reference) > 1 - 1e-9).sum() >= 5
    assert_close(r.x.double(), reference, rtol=0, atol=1e-6 if dtype == F64 else 1e-3)


def test_the_spectral_sphere_is_left_from_a_maximum_and_beside_other_variables():
    target = torch.diag(torch.tensor([3, 2, 0.5], dtype=F64))

    def cost(z):
        return (z[0] - target).square().sum() / 2 + z[1][0]

    x0 = (-torch.eye(3, dtype=F64), torch.eye(4, dtype=F64)[0])
    r = mc.minimize(cost, x0, (mc.SpectralSphere(), mc.Sphere()))
    assert r.success
    assert r.fun == pytest.approx(1.5)
