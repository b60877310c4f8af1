// sin, cos, tan and their inverses.
#pragma once

#include "coefficients.h"
#include "rounding.h"

// Internal linkage keeps the cold functions out of COMDAT groups, which Mach-O lacks.
namespace {

template <typename T, int N>
struct Trigonometric {
  using S = Simd<T, N>;
  using C = Coefficients<T>;
  using Vector = typename S::Vector;
  using Bits = typename S::Bits;

  static constexpr T pi = T(3.141592653589793);

  // Up to here the multiples of the parts of pi / 2 are exact.
  static constexpr T reduction_limit = sizeof(T) == 4 ? 0x1p13 : 0x1p23;

  // The sine and cosine of r, where |x| = quadrant * pi / 2 + r
  struct Reduced {
    Bits quadrant;
    Vector sin, cos;
  };

  INLINE Reduced reduce(Vector x) {
    Vector r = S::abs(x);
    auto quadrant = Rounding<T, N>::nearest_to_product(r, 2 / pi);
#pragma unroll
    for (T part : C::half_pi) r = quadrant.value * -part + r;
    Vector z = r * r;
    return {quadrant.low_bits, (r * z) * S::polynomial(z, C::sin) + r, z * S::polynomial(z, C::cos) + T(1)};
  }

  // sin(quadrant * pi / 2 + r)
  INLINE Vector sine_in(Bits quadrant, Reduced r) {
    Bits lower_half_plane = quadrant >> 1 << (8 * sizeof(T) - 1);
    return S::flip_sign(S::select((quadrant & 1) != 0, r.cos, r.sin), lower_half_plane);
  }

  template <double (*libm)(double)>
  NOINLINE __attribute__((cold)) static void redo_huge_lanes(T* results, const T* arguments) {
#pragma nounroll
    for (int i = 0; i < N; ++i) {
      double size = __builtin_fabs(arguments[i]);
      if (size > reduction_limit && size < S::infinity) results[i] = T(libm(arguments[i]));
    }
  }

  // Infinities and NaNs already give NaN, and stay off the slow path.
  template <double (*libm)(double)>
  INLINE Vector with_huge_lanes(Vector x, Vector result) {
    if (__builtin_expect(!S::any((S::abs(x) > reduction_limit) & (S::abs(x) < S::infinity)), true)) return result;
    T results[N], arguments[N];
    S::store(results, result);
    S::store(arguments, x);
    redo_huge_lanes<libm>(results, arguments);
    return S::load(results);
  }

  INLINE double libm_sin(double x) { return __builtin_sin(x); }
  INLINE double libm_cos(double x) { return __builtin_cos(x); }
  INLINE double libm_tan(double x) { return __builtin_tan(x); }

  INLINE Vector sin(Vector x) {
    Reduced r = reduce(x);
    return with_huge_lanes<libm_sin>(x, S::flip_sign(sine_in(r.quadrant, r), S::sign(x)));
  }

  INLINE Vector cos(Vector x) {
    Reduced r = reduce(x);
    return with_huge_lanes<libm_cos>(x, sine_in(r.quadrant + 1, r));
  }

  INLINE Vector tan(Vector x) {
    Reduced r = reduce(x);
    auto odd = (r.quadrant & 1) != 0;
    Vector ratio = S::select(odd, -r.cos, r.sin) / S::select(odd, r.sin, r.cos);
    return with_huge_lanes<libm_tan>(x, S::flip_sign(ratio, S::sign(x)));
  }

  // asin |x| up to 1/2. Beyond it, half of acos |x|, which is asin(sqrt((1 - |x|) / 2)).
  INLINE Vector folded_asin(Vector x) {
    Vector size = S::abs(x);
    Vector z = S::select(size > T(0.5), (T(1) - size) * T(0.5), x * x);
    Vector s = S::select(size > T(0.5), S::sqrt(z), size);
    return (s * z) * S::polynomial(z, C::asin) + s;
  }

  INLINE Vector asin(Vector x) {
    Vector angle = folded_asin(x);
    return S::flip_sign(S::select(S::abs(x) > T(0.5), pi / 2 - (angle + angle), angle), S::sign(x));
  }

  INLINE Vector acos(Vector x) {
    Vector angle = S::flip_sign(folded_asin(x), S::sign(x));
    return S::select(S::abs(x) > T(0.5), S::select(x < T(0), pi, T(0)) + (angle + angle), pi / 2 - angle);
  }

  INLINE Vector atan2(Vector y, Vector x) {
    Vector rise = S::abs(y), run = S::abs(x);
    auto steep = rise > run;
    Vector slope = S::select(steep, run, rise) / S::select(steep, rise, run);
    slope = S::select(rise == run, S::select(run == T(0), T(0), T(1)), slope);  // 0 / 0 and inf / inf
    Vector z = slope * slope;
    Vector angle = (slope * z) * S::polynomial(z, C::atan) + slope;
    angle = S::select(steep, pi / 2 - angle, angle);
    return S::flip_sign(S::select(S::sign(x) != 0, pi - angle, angle), S::sign(y));
  }
};

}  // namespace
