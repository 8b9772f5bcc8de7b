"""Choosing a plan, proving it on the artefact, and the verdict."""
