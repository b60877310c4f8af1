// The SVD of LANES 3x3 matrices by the method of McAdams, Selle, Tamstorf, Teran and Sifakis (2011):
//
//   void adstack_svd3_<TAG>x<LANES>(T* out, const T* a, int32_t sweeps)
//
// `a` is 9 vectors, a row-major matrix. `out` is 21: U (9), V (9) and sigma (3). U and V are rotations, and sigma
// falls in magnitude, with the sign of the determinant on its last entry.
//
// This replays ti.svd, so the pivot order, thresholds and sign conventions are the ones that Taichi uses. Where
// rounding noise alone picks a basis (repeated singular values, or two that vanish), the two may pick differently.
#include "simd.h"

namespace {

using T = ELEMENT;

// Wider inputs are done in pieces: the state already fills the registers, and more code only slows the JIT.
constexpr int piece_lanes = LANES * sizeof(T) < 64 ? LANES : 64 / sizeof(T);

using S = Simd<T, piece_lanes>;
using Vector = S::Vector;
using Matrix = Vector[3][3];

// Taichi rounds these to float for both types.
constexpr T cot_squared_eighth_pi = 5.82842712474619f;
constexpr T sin_eighth_pi = 0.3826834323650897f;
constexpr T cos_eighth_pi = 0.9238795325112867f;
constexpr T jacobi_threshold = 1e-20f;
constexpr T qr_threshold = 1e-12f;

#define EACH_AXIS(i) _Pragma("unroll") for (int i = 0; i < 3; ++i)

struct Angle {
  Vector cos, sin;
};

struct Quaternion {
  Vector real, axis[3];
};

INLINE Angle normalised(Vector cos, Vector sin) {
  Vector scale = T(1) / S::sqrt(cos * cos + sin * sin);
  return {cos * scale, sin * scale};
}

INLINE Angle doubled(Angle half) { return {half.cos * half.cos - half.sin * half.sin, T(2) * (half.cos * half.sin)}; }

INLINE void rotate(Angle angle, Vector& x, Vector& y) {
  Vector rotated_x = angle.cos * x + angle.sin * y;
  y = angle.cos * y - angle.sin * x;
  x = rotated_x;
}

INLINE Vector column_dot(const Matrix& m, int i, int j) {
  return m[0][i] * m[0][j] + m[1][i] * m[1][j] + m[2][i] * m[2][j];
}

// Half of the Jacobi angle to first order, or pi / 8 where that would overshoot.
INLINE Angle jacobi_half_angle(Vector diagonal_gap, Vector off_diagonal) {
  Vector sin = T(0.5) * off_diagonal;
  auto significant = sin * sin >= jacobi_threshold;
  sin = S::select(significant, sin, T(0));
  Vector cos = S::select(significant, diagonal_gap, T(1));
  auto overshoots = cos * cos <= cot_squared_eighth_pi * (sin * sin);
  Angle half = normalised(cos, sin);
  return {S::select(overshoots, cos_eighth_pi, half.cos), S::select(overshoots, sin_eighth_pi, half.sin)};
}

// The rotation that diagonalises A^T A, not normalised.
INLINE Quaternion eigenvectors(const Matrix& a, int32_t sweeps) {
  Vector diagonal[3], opposite[3];  // opposite[r] is the entry in neither row r nor column r
  EACH_AXIS(r) {
    diagonal[r] = column_dot(a, r, r);
    opposite[r] = column_dot(a, (r + 1) % 3, (r + 2) % 3);
  }
  Quaternion rotation = {T(1), {T(0), T(0), T(0)}};
#pragma nounroll
  for (int32_t sweep = 0; sweep < sweeps; ++sweep) {
    EACH_AXIS(p) {
      int q = (p + 1) % 3, r = (p + 2) % 3;
      Vector gap = diagonal[p] - diagonal[q];
      Angle half = jacobi_half_angle(gap, opposite[r]);
      Angle angle = doubled(half);

      // The rounded pi / 8 makes a rotation that also scales, so the untouched axis is scaled to match.
      Vector scale = half.cos * half.cos + half.sin * half.sin;
      diagonal[r] *= scale * scale;
      opposite[p] *= scale;
      opposite[q] *= scale;
      rotate(angle, opposite[q], opposite[p]);

      Vector cc = angle.cos * angle.cos, ss = angle.sin * angle.sin, cs = angle.cos * angle.sin;
      Vector transfer = T(2) * opposite[r] * cs;
      Vector first = cc * diagonal[p] + ss * diagonal[q] + transfer;
      diagonal[q] = cc * diagonal[q] + ss * diagonal[p] - transfer;
      diagonal[p] = first;
      opposite[r] = (cc - ss) * opposite[r] - cs * gap;

      rotate(half, rotation.axis[p], rotation.axis[q]);
      rotate(half, rotation.axis[r], rotation.real);
    }
  }
  return rotation;
}

INLINE void to_matrix(Quaternion rotation, Matrix& m) {
  Vector& w = rotation.real;
  auto& v = rotation.axis;
  Vector scale = T(1) / S::sqrt(w * w + v[0] * v[0] + v[1] * v[1] + v[2] * v[2]);
  w *= scale;
  EACH_AXIS(i) v[i] *= scale;
  EACH_AXIS(p) {
    int q = (p + 1) % 3, r = (p + 2) % 3;
    m[p][p] = w * w + v[p] * v[p] - v[q] * v[q] - v[r] * v[r];
    m[p][q] = T(2) * (v[p] * v[q] - w * v[r]);
    m[q][p] = T(2) * (v[p] * v[q] + w * v[r]);
  }
}

INLINE void swap_where(S::Mask mask, Vector& x, Vector& y) {
  Vector old_x = x;
  x = S::select(mask, y, x);
  y = S::select(mask, old_x, y);
}

// Sorts the columns of B by falling length, and those of V with them. A swap negates one, to keep V a rotation.
INLINE void sort_columns(Matrix& b, Matrix& v) {
  constexpr struct {
    int left, right, negated;
  } network[] = {{0, 1, 1}, {0, 2, 0}, {1, 2, 2}};
  Vector length[3];
  EACH_AXIS(j) length[j] = column_dot(b, j, j);
#pragma unroll
  for (auto [left, right, negated] : network) {
    auto misordered = length[left] < length[right];
    swap_where(misordered, length[left], length[right]);
    Vector sign = S::select(misordered, T(-1), T(1));
    EACH_AXIS(i) {
      swap_where(misordered, b[i][left], b[i][right]);
      swap_where(misordered, v[i][left], v[i][right]);
      b[i][negated] *= sign;
      v[i][negated] *= sign;
    }
  }
}

// One Givens rotation of the QR factorisation B = U R: clears b[row][pivot] and leaves the pivot non-negative.
INLINE void eliminate(Matrix& b, Matrix& u, int row, int pivot) {
  Vector below = b[row][pivot];
  Vector sin = S::select(below * below >= qr_threshold, below, T(0));
  Vector cos = S::at_least(S::abs(b[pivot][pivot]), qr_threshold);
  cos += S::sqrt(cos * cos + sin * sin);
  swap_where(b[pivot][pivot] < T(0), cos, sin);
  Angle angle = doubled(normalised(cos, sin));
  EACH_AXIS(k) {
    rotate(angle, b[pivot][k], b[row][k]);
    rotate(angle, u[k][pivot], u[k][row]);
  }
}

INLINE void decompose_piece(T* out, const T* in, int32_t sweeps) {
  Matrix a, b, u, v;
  EACH_AXIS(i) EACH_AXIS(j) a[i][j] = S::load(in + (3 * i + j) * LANES);
  to_matrix(eigenvectors(a, sweeps), v);
  EACH_AXIS(i) EACH_AXIS(j) {
    b[i][j] = a[i][0] * v[0][j] + a[i][1] * v[1][j] + a[i][2] * v[2][j];
    u[i][j] = T(i == j);
  }
  sort_columns(b, v);
  eliminate(b, u, 1, 0);
  eliminate(b, u, 2, 0);
  eliminate(b, u, 2, 1);
  EACH_AXIS(i) {
    EACH_AXIS(j) {
      S::store(out + (3 * i + j) * LANES, u[i][j]);
      S::store(out + (9 + 3 * i + j) * LANES, v[i][j]);
    }
    S::store(out + (18 + i) * LANES, b[i][i]);
  }
}

}  // namespace

extern "C" NOINLINE void EXPORTED(svd3)(T* out, const T* a, int32_t sweeps) {
#pragma nounroll
  for (int lane = 0; lane < LANES; lane += piece_lanes) decompose_piece(out + lane, a + lane, sweeps);
}
