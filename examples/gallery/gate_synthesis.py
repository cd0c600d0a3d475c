# %% [markdown]
# # Gate synthesis
#
# Build a two-qubit gate from CNOTs and one-qubit gates, which lie on the unitary group.
#
# Three CNOTs are enough for any gate, and almost every gate needs three (Vidal and Dawson, 2004).

# %%
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

unitary = mc.Stiefel()  # of square, complex matrices
target = unitary.random(4, 4, dtype=torch.complex128).data
cnot = torch.eye(4, dtype=torch.complex128)[[0, 1, 3, 2]]


def circuit(gates: torch.Tensor) -> torch.Tensor:
    """Multiply out layers of two one-qubit gates, with a CNOT between each layer and the next."""
    first, *rest = torch.einsum("lab,lcd->lacbd", gates[:, 0], gates[:, 1]).reshape(-1, 4, 4)
    for layer in rest:
        first = layer @ cnot @ first
    return first


plt.figure(figsize=(6, 3.2), layout="constrained")
errors = []
for cnots in range(4):
    start = unitary.random(cnots + 1, 2, 2, 2, dtype=torch.complex128)
    result = mc.least_squares(lambda gates: circuit(gates) - target, start, unitary)
    assert result.success
    errors.append((circuit(result.x) - target).norm().item())
    plt.semilogy((2 * result.history.cost) ** 0.5, ".-", label=f"CNOTs: {cnots}")

print("Errors with 0 to 3 CNOTs:", ", ".join(f"{error:.0e}" for error in errors))
assert errors[3] < 1e-8 < 1e-3 < min(errors[:3])

plt.gca().set(xlabel="iteration", ylabel="‖circuit − target‖")
plt.legend()
plt.show()
