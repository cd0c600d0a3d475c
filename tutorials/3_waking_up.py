# %% [markdown]
# # Theorem 3: an empty mask wakes up
#
# If the mask drops everything, the point stays where it is. Could it stay for ever?
#
# ## Symbols
#
# As in [theorem 2](2_descent.py), $g$ is the gradient at a point $w$ of the unit sphere, and
# $v^\perp = v - \langle w, v \rangle w$. The update is now a momentum, with a decay
# $0 < \beta < 1$:
#
# $$m_k = \beta m_{k-1} + (1 - \beta) g.$$
#
# Its entry $i$ is $m_{k,i}$.
# At step $k$, the mask keeps coordinate $i$ if $m_{k,i}^\perp g_i^\perp > 0$. While it keeps none,
# $w$ does not move, and so $g$ does not change.
#
# ## The theorem
#
# **Theorem 3** (Yuan and Nie). Suppose that $w$ is not a critical point, so that $g^\perp \ne 0$,
# and that the mask is empty at step 0. Then, **whatever $m_0$ is**, it opens after finitely many
# steps.
#
# The proof also counts them. For each $i$ with $g_i^\perp \ne 0$, let
# $c_i = -m_{0,i}^\perp / g_i^\perp$, which is not negative, and let $c$ be the least of those. The
# mask opens at the first
#
# $$k > \frac{\log(1 + c)}{\log(1 / \beta)}.$$
#
# **Proof.** The recursion says that $m_k - g = \beta (m_{k-1} - g)$, so
# $m_k = g + \beta^k (m_0 - g)$. Projection is linear, so the same holds for the tangent parts. Take
# coordinate $i$, and multiply by $g_i^\perp$:
#
# $$m_{k,i}^\perp g_i^\perp = (g_i^\perp)^2 \, (1 - \beta^k (1 + c_i)).$$
#
# Since $g^\perp \ne 0$, some $g_i^\perp$ is not zero. For each such $i$, the product is positive
# just when $\beta^k (1 + c_i) < 1$, which happens first for the least $c_i$. ∎
#
# The hypothesis is needed: if $g^\perp = 0$, every product is zero, and the mask rightly stays
# shut.
#
# ## In numbers
#
# Each momentum below is random, with a radial part, and opposes $g^\perp$ in every coordinate.

# %%
import math

import geoopt
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
sphere = mc.Sphere()


def wait(size: float, beta: float) -> tuple[float, int]:
    """Return c for a random momentum of about this size, and the steps until the point moves."""
    w, g = geoopt.ManifoldParameter(sphere.random(5)), torch.randn(5)
    ratios = -torch.ones(5)
    while (ratios < 0).any():
        momentum = size * torch.randn(5)
        ratios = -sphere.proju(w.data, momentum) / sphere.proju(w.data, g)
    optimizer = mc.Cautious(torch.optim.SGD([w], lr=0.1, momentum=beta, dampening=beta))
    optimizer.state[w]["momentum_buffer"], w.grad, steps = momentum, g, 0
    while not optimizer.kept_share > 0:
        optimizer.step()
        steps += 1
    return ratios.min().item(), steps


plt.figure(figsize=(6, 3.4), layout="constrained")
for beta in (0.5, 0.8, 0.9):
    least, counted = zip(*sorted(wait(2.0**k, beta) for k in range(12)), strict=True)
    predicted = [math.log(1 + c) / math.log(1 / beta) for c in least]
    assert list(counted) == [math.floor(k) + 1 for k in predicted]
    (line,) = plt.semilogx(least, predicted, label=f"β = {beta}")
    plt.plot(least, counted, "o", color=line.get_color())
plt.gca().set(xlabel="c", ylabel="steps", title="Counted (dots) and the bound (lines)")
plt.legend()
plt.show()

# %% [markdown]
# ## Why Adam needs the tangent gradient
#
# The proof needs the update to tend to a positive multiple of $g$. Adam's tends to
# $\operatorname{sign}(g)$ instead.
# On a sphere $g$ has a radial part that does not vanish at the optimum, so that is close
# to $\pm\operatorname{sign}(w)$, whose tangent part has nothing to do with the cost. The mask is
# then empty in most steps, and the point stalls.
#
# Fed $g^\perp$, Adam tends to $\operatorname{sign}(g^\perp)$, which always descends. `Cautious`
# does that for you. Here are both, written out, on a Rayleigh quotient with a large radial
# gradient.

# %%
a = torch.randn(8, 8)
a = a + a.T + 10 * torch.eye(8)
least, start, step = torch.linalg.eigvalsh(a)[0], sphere.random(8), mc.CautiousManifold(sphere).step
errors, adam = {}, plt.figure(figsize=(6, 3.4), layout="constrained").gca()
for fed in ("Euclidean", "tangent"):
    w, mean, square, errors[fed] = start, 0, 0, []
    for t in range(1, 801):
        g = 2 * a @ w
        food = g if fed == "Euclidean" else sphere.proju(w, g)
        mean, square = 0.9 * mean + 0.1 * food, 0.999 * square + 0.001 * food**2
        update = mean / (1 - 0.9**t) / ((square / (1 - 0.999**t)).sqrt() + 1e-8)
        w = step(w, update, g, lr=0.01)
        errors[fed].append(max(w @ a @ w - least, 1e-15))
    adam.semilogy(errors[fed], label=f"fed the {fed} gradient")
    print(f"Fed the {fed} gradient, Adam ends {errors[fed][-1]:.1e} above the least eigenvalue.")
assert errors["Euclidean"][-1] > 1e-2
assert errors["tangent"][-1] < 1e-10

adam.set(xlabel="step", ylabel="cost above the optimum", title="Cautious Adam on a sphere")
adam.legend()
plt.show()
