"""Derivatives of whole simulations beyond the gradient."""
