# %% [markdown]
# # Theorem 3: an empty mask wakes up
#
# If the mask drops everything, the point stays where it is. Could it stay for ever? Not with
# momentum: while the point is still, the gradient g is constant, and m ← β·m + (1 − β)·g tends to
# it. From m₀ = −c·g, the momentum after k steps is (1 − (1 + c)·βᵏ)·g. It turns round, and the
# mask opens, at the first k above log(1 + c) / log(1 / β).

# %%
import math

import geoopt
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
sphere = mc.Sphere()


def steps_until_it_moves(c: float, beta: float) -> int:
    w, g = geoopt.ManifoldParameter(sphere.random(5)), torch.randn(5)
    optimizer = mc.Cautious(torch.optim.SGD([w], lr=0.1, momentum=beta, dampening=beta))
    optimizer.state[w]["momentum_buffer"] = -c * g
    w.grad, steps = g, 0
    while not optimizer.kept_share > 0:
        optimizer.step()
        steps += 1
    return steps


figure, (waiting, adam) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
opposition = [0.3 * 2**k for k in range(10)]
for beta in (0.5, 0.8, 0.9):
    counted = [steps_until_it_moves(c, beta) for c in opposition]
    predicted = [math.log(1 + c) / math.log(1 / beta) for c in opposition]
    assert counted == [math.floor(k) + 1 for k in predicted]
    (line,) = waiting.semilogx(opposition, predicted, label=f"β = {beta}")
    waiting.plot(opposition, counted, "o", color=line.get_color())
waiting.set(xlabel="c", ylabel="steps", title="Counted (dots) and closed form (lines)")
waiting.legend()

# %% [markdown]
# ## Why Adam needs the tangent gradient
#
# The proof needs the update to tend to a multiple of g. Adam's tends to sign(g) instead. On a
# sphere g has a radial part that does not vanish at the optimum, so sign(g) is close to sign(w),
# whose tangent part has nothing to do with the cost. The mask can then stay shut for good.
#
# Fed g⊥, Adam tends to sign(g⊥), which always descends. `Cautious` does that for you. Here are
# both, written out, on a Rayleigh quotient with a large radial gradient.

# %%
a = torch.randn(8, 8)
a = a + a.T + 10 * torch.eye(8)
least, start, step = torch.linalg.eigvalsh(a)[0], sphere.random(8), mc.CautiousManifold(sphere).step
errors = {}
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
