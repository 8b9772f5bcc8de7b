"""The two models as one aligned pair, its groups, and the recipes that change it."""
