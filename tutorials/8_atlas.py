# %% [markdown]
# # Atlas's cascade
#
# Atlas (Horváth, 2025) splits a run of $T$ steps in three, and limits each step by the loss's
# curvature.
#
# ## The update
#
# At step $t$, the weights $\theta$ have $n$ entries. Products, roots and quotients of vectors are
# taken entry by entry, and $\epsilon = 10^{-8}$. In a model, each tensor has its own mean, clip
# and $\tau$, while $h$, $r$ and the step's length are those of all the weights together.
#
# **The gradient** $g$ is centred, and then clipped at the size of a typical weight:
#
# $$
# c = g - \mathrm{mean}(g), \qquad g^\star = c \, \min\left(1, \frac{\sqrt{n}
# \; \mathrm{median}({|\theta|})}{\|c\|}\right).
# $$
#
# Centring is skipped where the mean holds over half of $\|g\|^2$.
#
# **The curvature** is probed every ten steps. For a vector $z$ of random signs and the Hessian $H$,
# the mean of $z^\top H z$ is the trace of $H$. So one product gives an estimate $h$, and the
# *radius* $r$:
#
# $$h = |z^\top H z|, \qquad r = \sqrt{h}.$$
#
# **The phase** proposes an update $u$. The buffers $m$, $v$ and $s$ start at zero, and
# $s \leftarrow 0.999 s + 0.001 (g^\star)^2$ in every phase.
#
# 1. While $t < 0.2 T$, AdaGrad with momentum:
#
#    $$
#    m \leftarrow 0.9 m + g^\star, \qquad v \leftarrow v + (g^\star)^2, \qquad u = \frac{m}{\sqrt{v}
#    + \epsilon}.
#    $$
#
# 2. While $t < 0.8 T$, the *rectified* step. It is Adam's with $h$ in the divisor, scaled by a
#    running ratio $\tau$ to about the size of the weights:
#
#    $$m \leftarrow 0.9 m + 0.1 g^\star, \qquad p = \frac{m}{\sqrt{s / (1 - 0.999^t)} + h},$$
#
#    $$\tau \leftarrow 0.9 \tau + 0.1 \frac{\|\theta\|}{\|p\| + \epsilon}, \qquad u = \tau p.$$
#
#    $\tau$ starts at its first ratio, and is at most three times the present one.
#
# 3. After that, Nesterov's:
#
#    $$m \leftarrow 0.9 m + 0.1 g^\star, \qquad u = 0.9 m + g^\star.$$
#
# **The step.** The rate falls from $\eta_0$ as $\eta = \eta_0 (1 + \cos(\pi (t - 1) / T)) / 2$.
# Here $u$ first goes through
# [the cautious mask](2_descent.py). With the weight decay $\lambda$,
#
# $$
# \Delta = \eta u \, \min\left(1, \frac{r}{\|\eta u\| + \epsilon}\right), \qquad \theta \leftarrow
# \theta - \Delta - \eta \lambda \theta.
# $$
#
# On a manifold, $g$ and $z$ are tangent, $H$ is the Riemannian Hessian, and a retraction takes the
# step. Then the loss is computed again on the same batch. If it has risen by over 5%, the step is
# undone and the rate backs off. [The departures](../docs/departures.md#atlas) list our floors, and
# say which of these choices are ours.
#
# ## Why the radius grows with curvature
#
# A classical trust radius shrinks where the loss bends sharply. This one grows, because it measures
# something else. For a negative log-likelihood near its fit, the Hessian is about the mean of
# $g_i g_i^\top$ over the examples' own gradients $g_i$, which is Fisher's identity. Taking traces,
#
# $$r^2 \approx \mathrm{tr}(H) \approx \mathrm{mean}_i \, \|g_i\|^2.$$
#
# So $r$ is about the root mean square of the examples' gradients, which grows with the curvature.
# That is our reading of the formula. It is not a safe length: multiplying the loss by 100
# multiplies $r$ by 10, and leaves the steps of the first two phases nearly as they were. So the
# radius stops only a step that is far too long, as in the run below, and safety is the rollback's
# job.
#
# ## A run

# %%
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import manifold_caution as mc

images, labels = map(torch.as_tensor, load_digits(return_X_y=True))


def train(spike: float, **options: object) -> list[mc.AtlasStats]:
    """Train a small network. Step 150 gets a rate that is `spike` times too large."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    mc.constrain(model[0], "weight", mc.Stiefel())
    optimizer, stats = mc.Atlas(model.parameters(), total_steps=300, **options), []
    rate = optimizer.param_groups[0]["lr"]
    for step, rows in enumerate(torch.randint(len(images), (300, 256)), start=1):

        def closure(rows: torch.Tensor = rows) -> torch.Tensor:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[rows].float() / 16), labels[rows])
            loss.backward()
            return loss

        optimizer.param_groups[0]["lr"] = spike * rate if step == 150 else rate
        optimizer.step(closure)
        stats.append(optimizer.stats)
    return stats


stats = train(spike=300)
print(stats[149])
assert stats[149].clamp < 1  # the radius shortened the step
assert stats[149].rolled_back  # it was still too long
assert [stats[step - 1].phase for step in (59, 60, 239, 240)] == [1, 2, 2, 3]
assert stats[-1].loss < stats[0].loss / 20

mc.Atlas.plot(stats)
plt.show()

# %% [markdown]
# ## A run in which the radius matters
#
# Now turn the rollback off, and make the bad step worse. A floor far above any step takes the
# radius away, and changes nothing else.

# %%
runs = {
    "with the radius": train(spike=10_000, safe_step=False),
    "without it": train(spike=10_000, safe_step=False, min_radius=1e9),
}
plt.figure(figsize=(6, 3.4), layout="constrained")
for label, run in runs.items():
    plt.semilogy([row.loss for row in run], label=label)
    print(f"The last loss {label} is {run[-1].loss:.3f}.")
assert runs["with the radius"][-1].loss < runs["without it"][-1].loss / 3
plt.gca().set(xlabel="step", ylabel="loss")
plt.legend()
plt.show()
