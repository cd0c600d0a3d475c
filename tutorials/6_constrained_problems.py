# %% [markdown]
# # Constrained problems
#
# `minimize` takes a cost, a start and a manifold. Most answers below are checked another way.
#
# ## PCA, and non-negative PCA
#
# The leading principal subspace maximises tr(XᵀCX) on the Grassmann manifold. A tensor start gets
# its gradients from autograd. Further constraints go on top of the manifold, as in SciPy.

# %%
import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse
import torch
from sklearn.datasets import load_digits

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
c = torch.cov(torch.tensor(load_digits().data).T)

pca = mc.minimize(lambda x: -(x.T @ c @ x).trace(), torch.randn(64, 5), mc.Grassmann())
assert mc.Grassmann().dist(pca.x, torch.linalg.eigh(c).eigenvectors[:, -5:]) < 1e-6

rule = {"type": "ineq", "fun": lambda x: x}
positive = mc.minimize(lambda x: -x @ c @ x, torch.ones(64), mc.Sphere(), constraints=rule)
print(positive)
assert positive.success
assert positive.violation < 1e-8
assert (positive.multipliers[0] * positive.x).abs().max() < 1e-5  # only zero pixels are held

# %% [markdown]
# ## Thomson's problem, from many starts
#
# Charges on a sphere have many local minima. `starts=32` solves from 32 points as one batch, and
# lists the minima that it found.

# %%
i, j = torch.triu_indices(60, 60, 1)


def energy(x: torch.Tensor) -> torch.Tensor:
    return (2 - 2 * (x @ x.T)[i, j]).rsqrt().sum()


charges = mc.minimize(energy, torch.randn(60, 3), mc.Sphere(), starts=32)
print(charges)
assert sum(minimum.count for minimum in charges.minima) == 32
assert len(charges.minima) > 1

# %% [markdown]
# ## Max-cut, with a certificate
#
# The relaxation maximises tr(VᵀLV) / 4 over matrices with unit rows. With a NumPy start, the cost
# can be any NumPy or SciPy code. For the row sums y of (LV / 4) ⊙ V, no V of any rank can beat
# Σy − n·min(0, λ), where λ is the least eigenvalue of diag(y) − L / 4. So a closed gap proves that
# the answer is the global one.

# %%
rng, n = np.random.default_rng(0), 200
edges = np.triu(rng.random((n, n)) < 0.04, 1)
quarter = scipy.sparse.csgraph.laplacian(scipy.sparse.csr_array((edges | edges.T) / 4)).tocsr()


def cost_and_gradient(v: np.ndarray) -> tuple[float, np.ndarray]:
    product = quarter @ v
    return -np.vdot(v, product), -2 * product


relaxed = mc.minimize(cost_and_gradient, rng.normal(size=(n, 20)), mc.Sphere(), jac=True)
y = (quarter @ relaxed.x * relaxed.x).sum(1)
bound = y.sum() - n * min(0, np.linalg.eigvalsh(np.diag(y) - quarter)[0])
sides = np.sign(relaxed.x @ rng.normal(size=(20, 2000)))  # cut the rows by random planes
cuts = (sides * (quarter @ sides)).sum(0)
print(f"relaxation {-relaxed.fun:.6f}, bound {bound:.6f}, best cut {cuts.max():.0f}")
assert bound + relaxed.fun < 1e-6 * bound
assert 0.878 * bound < cuts.mean() <= cuts.max() <= bound  # Goemans and Williamson's guarantee

# %% [markdown]
# ## A manifold of your own
#
# Two methods are enough: the nearest point, and the projection on the tangent space. This is a
# torus in R³, around the unit circle.


# %%
class Torus(mc.Manifold):
    def core(self, x: torch.Tensor) -> torch.Tensor:
        return mc.Sphere().projx(x * torch.tensor([1, 1, 0]))

    def projx(self, x: torch.Tensor) -> torch.Tensor:
        return self.core(x) + mc.Sphere(0.4).projx(x - self.core(x))

    def proju(self, x: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
        return mc.Sphere(0.4).proju(x - self.core(x), u)


assert mc.check_retraction(torch.randn(3), Torus()).ok
lowest = mc.minimize(lambda x: x[0] + x[2], torch.randn(3), Torus())
assert abs(lowest.fun + 1 + 0.4 * 2**0.5) < 1e-12
ring = mc.minimize(lambda x: (1 / torch.pdist(x)).sum(), torch.randn(150, 3), Torus(), tol=1e-3)
assert ring.success

# %%
figure = plt.figure(figsize=(12, 3), layout="constrained")
image, minima, rounding = (figure.add_subplot(1, 4, k) for k in (1, 2, 3))
image.imshow(positive.x.view(8, 8), cmap="Blues")
image.set(title="Non-negative principal axis", xticks=[], yticks=[])
minima.stem(
    [m.cost - charges.fun for m in charges.minima], [m.count for m in charges.minima], basefmt=" "
)
minima.set(title="60 charges", xlabel="energy above the best", ylabel="starts, of 32")
rounding.hist(cuts, np.arange(cuts.min(), cuts.max() + 2, 2))
rounding.axvline(bound, color="C3", label="certified bound")
rounding.set(title="Max-cut", xlabel="edges cut by a random plane")
rounding.legend(loc="upper left")
rounding.margins(y=0.25)
torus = figure.add_subplot(1, 4, 4, projection="3d")
around, across = np.meshgrid(np.linspace(0, 2 * np.pi, 31), np.linspace(0, 2 * np.pi, 11))
reach = 1 + 0.4 * np.cos(across)
mesh = reach * np.cos(around), reach * np.sin(around), 0.4 * np.sin(across)
torus.plot_wireframe(*mesh, color="0.7", lw=0.5)
torus.view_init(50)
torus.scatter(*ring.x.T, s=12)
torus.set_box_aspect((2.8, 2.8, 0.8), zoom=1.25)
torus.set_title("150 charges on a torus")
torus.axis("off")
plt.show()
