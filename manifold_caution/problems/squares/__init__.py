"""A sum of squares as the user gave it: residuals, a loss, and the Jacobian that we find."""
