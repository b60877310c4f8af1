"""Makes the gradient of `U f(S) V^T` and its like exact where singular values or eigenvalues repeat.

Turn columns i and j of U and V by a small angle, and call the rate at which the loss changes their *shear*. The adjoint
of the decomposition needs shear / (S_i - S_j). Where the two values are close, both are lost in rounding, and the
adjoints of U, S and V no longer hold the quotient. Its limit is half the rate at which the shear changes as the values
are *split*, with S_i + z and S_j - z.

So a decomposition gains one more result for each pair of its values: the split z, which is zero. Each value y that is
put together from the vectors gains a term that changes only its gradient:

    y   ->   y + z / 2 * d(dy / d angle) / dz

The adjoint of z is then the limit, summed over all uses. `ad/reverse/decompositions.py` takes it wherever it agrees
with the plain quotient to within rounding. So a use that these passes misjudge cannot spoil a quotient that is sound.

All decompositions of a kernel turn and split together, as no y depends on how another decomposition is turned.
"""
