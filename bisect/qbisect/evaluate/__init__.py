"""The one cached gate to the workers, and what its figures are worth."""
