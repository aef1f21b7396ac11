// Fourier transforms of contiguous rows of any length, in float or double, scaled as in jax.lax.fft.
// `scratch` is aligned for T. In elements of Complex<T> it holds n + (2 + 2 min(rows, 32)) length, where length is n
// if n has no prime factor above 31, else 4 n.
#ifndef JAXTRANS_FFT_H
#define JAXTRANS_FFT_H

#include "jaxtrans/complex.h"
#include "jaxtrans/config.h"
#include "jaxtrans/threads.h"

namespace jt {
namespace fourier {

inline constexpr Index largest_radix = 31;
inline constexpr Index rows_in_scratch = 32;

JT_INLINE Index least(Index a, Index b) { return a < b ? a : b; }

template <class T>
JT_INLINE Complex<T> times_minus_i(Complex<T> a) { return {a.im, -a.re}; }

// Complex numbers whose real and imaginary parts are kept apart, so that vectors need no shuffling.
template <class T>
struct Split {
  T *re, *im;

  // Takes `count` numbers from the scratch.
  static Split take(T*& scratch, Index count) {
    scratch += 2 * count;
    return {scratch - 2 * count, scratch - count};
  }

  JT_INLINE Complex<T> operator[](Index i) const { return {re[i], im[i]}; }
  JT_INLINE void set(Index i, Complex<T> value) const {
    re[i] = value.re;
    im[i] = value.im;
  }
};

// exp(-2 pi i k / n) for k < n. The angle is reduced in integers, so quarter turns are exact.
inline Complex<double> unit_root(int64_t k, int64_t n) {
  const int64_t quarters = (8 * k + n) / (2 * n);
  const double angle = 1.57079632679489661923 * static_cast<double>(4 * k - quarters * n) / static_cast<double>(n);
  Complex<double> root = {JT_BUILTIN(cos)(angle), -JT_BUILTIN(sin)(angle)};
  for (int64_t turn = 0; turn < quarters; ++turn) root = times_minus_i(root);
  return root;
}

// The first `count` powers of exp(-2 pi i / n), each as the product of two that are computed directly.
template <class T>
JT_NOINLINE void fill_roots(Index count, Index n, Split<T> roots) {
  constexpr Index most = 32;
  Complex<double> fine[most];
  Index step = 1;
  while (step < most && 4 * step * step <= count) step *= 2;
  for (Index j = 0; j < step; ++j) fine[j] = unit_root(j, n);
  for (Index i = 0; i < count; i += step) {
    const Complex<double> coarse = unit_root(i, n);
    for (Index j = 0; j < least(step, count - i); ++j) roots.set(i + j, Complex<T>(coarse * fine[j]));
  }
}

// One step of Stockham's algorithm. `from` is [radix][groups][run] and `to` is [groups][radix][run]; output r of group
// g is multiplied by roots[g r root_step].
template <class T>
struct Pass {
  Index groups, run, root_step;
  Split<T> roots, from, to;

  template <int Radix>
  JT_NOINLINE void apply() const {
    const Split<T> x = from, y = to;
    const Index count = run, stride = groups * run;
    for (Index g = 0; g < groups; ++g) {
      const Index source = g * count, target = Radix * source;
      const auto root = [&](Index r) { return roots[r < Radix ? g * r * root_step : 0]; };
      const Complex<T> w1 = root(1), w2 = root(2), w3 = root(3), w4 = root(4);
      JT_INDEPENDENT
      for (Index q = 0; q < count; ++q) {
        const Index i = source + q, o = target + q;
        const Complex<T> a = x[i], b = x[i + stride];
        if constexpr (Radix == 2) {
          y.set(o, a + b);
          y.set(o + count, (a - b) * w1);
        } else if constexpr (Radix == 3) {
          const Complex<T> c = x[i + 2 * stride], sum = b + c, even = a - sum * T(0.5);
          const Complex<T> odd = times_minus_i(b - c) * T(0.86602540378443864676);
          y.set(o, a + sum);
          y.set(o + count, (even + odd) * w1);
          y.set(o + 2 * count, (even - odd) * w2);
        } else if constexpr (Radix == 4) {
          const Complex<T> c = x[i + 2 * stride], d = x[i + 3 * stride], odd = times_minus_i(b - d);
          y.set(o, (a + c) + (b + d));
          y.set(o + count, ((a - c) + odd) * w1);
          y.set(o + 2 * count, ((a + c) - (b + d)) * w2);
          y.set(o + 3 * count, ((a - c) - odd) * w3);
        } else {
          constexpr T cos1 = T(0.30901699437494742410), cos2 = T(-0.80901699437494742410);
          constexpr T sin1 = T(0.95105651629515357212), sin2 = T(0.58778525229247312917);
          const Complex<T> c = x[i + 2 * stride], d = x[i + 3 * stride], e = x[i + 4 * stride];
          const Complex<T> even1 = a + (b + e) * cos1 + (c + d) * cos2;
          const Complex<T> even2 = a + (b + e) * cos2 + (c + d) * cos1;
          const Complex<T> odd1 = times_minus_i((b - e) * sin1 + (c - d) * sin2);
          const Complex<T> odd2 = times_minus_i((b - e) * sin2 - (c - d) * sin1);
          y.set(o, a + (b + e) + (c + d));
          y.set(o + count, (even1 + odd1) * w1);
          y.set(o + 2 * count, (even2 + odd2) * w2);
          y.set(o + 3 * count, (even2 - odd2) * w3);
          y.set(o + 4 * count, (even1 - odd1) * w4);
        }
      }
    }
  }

  // Any radix, by the definition of the transform.
  JT_NOINLINE void apply(Index radix) const {
    const Split<T> x = from, y = to;
    const Index count = run, stride = groups * run;
    for (Index g = 0; g < groups; ++g) {
      for (Index r = 0; r < radix; ++r) {
        const Index source = g * count, target = (g * radix + r) * count;
        for (Index q = 0; q < count; ++q) y.set(target + q, x[source + q] * roots[g * r * root_step]);
        for (Index j = 1, power = r; j < radix; ++j, power += power + r < radix ? r : r - radix) {
          const Index turn = g * r + power * groups;
          const Complex<T> w = roots[(turn < groups * radix ? turn : turn - groups * radix) * root_step];
          JT_INDEPENDENT
          for (Index q = 0; q < count; ++q) y.set(target + q, y[target + q] + x[source + j * stride + q] * w);
        }
      }
    }
  }
};

// Forward transforms of n points. A length with a large prime factor becomes a convolution, by Bluestein's method.
template <class T>
class Plan {
 public:
  // Keeps its tables at the start of the scratch, and moves `scratch` past them.
  Plan(Index n, T*& scratch) : n_(n), length_(padded_length(n)), roots_(Split<T>::take(scratch, length_)) {
    fill_roots(length_, length_, roots_);
    if (length_ == n) return;
    chirp_ = Split<T>::take(scratch, n);
    filter_ = Split<T>::take(scratch, length_);
    for (Index i = 0; i < length_; ++i) filter_.set(i, {0, 0});
    for (Index i = 0; i < n; ++i) {
      chirp_.set(i, Complex<T>(unit_root(int64_t{i} * i % (int64_t{2} * n), int64_t{2} * n)));
      filter_.set(i, conj(chirp_[i]) / static_cast<T>(length_));
      filter_.set(i ? length_ - i : 0, filter_[i]);
    }
    T* unused = scratch;
    Split<T> data = filter_, spare = Split<T>::take(unused, length_);
    passes(1, data, spare);
    for (Index i = 0; i < length_; ++i) filter_.set(i, data[i]);
  }

  Index length() const { return length_; }

  // Transforms `width` interleaved rows in `data`. The two buffers, of length() * width, may change places.
  JT_NOINLINE void run(Index width, Split<T>& data, Split<T>& spare) const {
    if (length_ == n_) return passes(width, data, spare);
    multiply(n_, width, data, chirp_);
    for (Index i = n_ * width; i < length_ * width; ++i) data.set(i, {0, 0});
    passes(width, data, spare);
    multiply(length_, width, data, filter_);
    // Exchanging the real and imaginary parts, before and after, turns a transform into its inverse.
    data = {data.im, data.re};
    passes(width, data, spare);
    data = {data.im, data.re};
    multiply(n_, width, data, chirp_);
  }

 private:
  static Index padded_length(Index n) {
    Index rest = n, length = 1;
    for (Index factor = 2; factor <= largest_radix && rest > 1; ++factor) {
      while (rest % factor == 0) rest /= factor;
    }
    if (rest == 1) return n;
    while (length < 2 * n - 1) length *= 2;
    return length / 4 * 3 >= 2 * n - 1 ? length / 4 * 3 : length;
  }

  static JT_NOINLINE void multiply(Index count, Index width, Split<T> data, Split<T> factors) {
    for (Index i = 0; i < count; ++i) {
      const Complex<T> factor = factors[i];
      for (Index q = i * width; q < (i + 1) * width; ++q) data.set(q, data[q] * factor);
    }
  }

  JT_NOINLINE void passes(Index width, Split<T>& data, Split<T>& spare) const {
    for (Index rest = length_, done = 1; rest > 1;) {
      Index radix = rest % 4 == 0 ? 4 : 2;
      while (rest % radix != 0) ++radix;
      rest /= radix;
      const Pass<T> pass = {rest, done * width, done, roots_, data, spare};
      switch (radix) {
        case 2: pass.template apply<2>(); break;
        case 3: pass.template apply<3>(); break;
        case 4: pass.template apply<4>(); break;
        case 5: pass.template apply<5>(); break;
        default: pass.apply(radix);
      }
      done *= radix;
      data = pass.to;
      spare = pass.from;
    }
  }

  Index n_, length_;
  Split<T> roots_, chirp_ = {}, filter_ = {};
};

// One row among interleaved ones.
template <class T>
struct Row {
  Split<T> data;
  Index width, lane;

  JT_INLINE Complex<T> operator[](Index i) const { return data[i * width + lane]; }
};

// Calls `visit(i, q)` for each point i of each of the interleaved rows q.
template <class Visit>
JT_INLINE void each(Index points, Index width, const Visit visit) {
  if (width < 4) {
    for (Index q = 0; q < width; ++q) {
      for (Index i = 0; i < points; ++i) visit(i, q);
    }
    return;
  }
  for (Index i = 0; i < points; ++i) {
    JT_INDEPENDENT
    for (Index q = 0; q < width; ++q) visit(i, q);
  }
}

// Transforms the n points `read(row, i)` of each row, and calls `write(row, i, result)` for each i below `written`.
// Several rows are interleaved, which fills the vectors even in the first passes.
template <class T, class Read, class Write>
inline void transform(Index rows, Index n, Index written, T* scratch, Read read, Write write) {
  constexpr Index cached_points = 1 << 16, points_per_thread = 1 << 12;
  const Plan<T> plan(n, scratch);
  const Index slots = least(rows, rows_in_scratch), length = plan.length();
  const Index workers = least(least(thread_count(), slots), 1 + rows * length / points_per_thread);
  const Index most = length * 8 > cached_points ? 1 : least(slots / workers, length * 16 > cached_points ? 8 : 16);
  const auto work = [&](Index worker) {
    T* room = scratch + worker * 4 * length * most;
    Split<T> data = Split<T>::take(room, length * most), spare = Split<T>::take(room, length * most);
    const Index end = rows * (worker + 1) / workers;
    for (Index first = rows * worker / workers; first < end; first += most) {
      const Index width = least(most, end - first);
      each(n, width, [=](Index i, Index q) JT_INLINED { data.set(i * width + q, read(first + q, i)); });
      plan.run(width, data, spare);
      each(written, width, [=](Index i, Index q) JT_INLINED { write(first + q, i, Row<T>{data, width, q}); });
    }
  };
  parallel_for({0, workers}, work);
}

}  // namespace fourier

// y[rows, n] from x[rows, n]; the inverse divides by n. y may be x.
template <class T>
JT_NOINLINE void fft(Index rows, Index n, const Complex<T>* x, Complex<T>* y, bool inverse, void* scratch) {
  using namespace fourier;
  if (rows == 0 || n == 0) return;
  // The inverse is the conjugate of the transform of the conjugate.
  const T sign = inverse ? -1 : 1, scale = inverse ? 1 / static_cast<T>(n) : 1;
  transform(
      rows, n, n, static_cast<T*>(scratch),
      [=](Index row, Index i) { return Complex<T>{x[row * n + i].re, sign * x[row * n + i].im}; },
      [=](Index row, Index i, Row<T> z) { y[row * n + i] = {scale * z[i].re, sign * scale * z[i].im}; });
}

// The same down each column of x[n, columns]. The scratch is that for as many rows.
template <class T>
JT_NOINLINE void fft_columns(Index columns, Index n, const Complex<T>* x, Complex<T>* y, bool inverse, void* scratch) {
  using namespace fourier;
  if (columns == 0 || n == 0) return;
  const T sign = inverse ? -1 : 1, scale = inverse ? 1 / static_cast<T>(n) : 1;
  transform(
      columns, n, n, static_cast<T*>(scratch),
      [=](Index j, Index i) { return Complex<T>{x[i * columns + j].re, sign * x[i * columns + j].im}; },
      [=](Index j, Index i, Row<T> z) { y[i * columns + j] = {scale * z[i].re, sign * scale * z[i].im}; });
}

// y[rows, n / 2 + 1] from the real x[rows, n], for n > 0. An even row is transformed as n / 2 complex numbers.
template <class T>
JT_NOINLINE void rfft(Index rows, Index n, const T* x, Complex<T>* y, void* scratch) {
  using namespace fourier;
  if (rows == 0 || n == 0) return;
  const Index half = n / 2, bins = half + 1;
  T* room = static_cast<T*>(scratch);
  if (n % 2 != 0) {
    return transform(
        rows, n, bins, room, [=](Index row, Index i) { return Complex<T>{x[row * n + i], 0}; },
        [=](Index row, Index i, Row<T> z) { y[row * bins + i] = {z[i].re, i ? z[i].im : 0}; });
  }
  const Split<T> roots = Split<T>::take(room, half);
  fill_roots(half, n, roots);
  transform(
      rows, half, half / 2 + 1, room,
      [=](Index row, Index i) { return Complex<T>{x[row * n + 2 * i], x[row * n + 2 * i + 1]}; },
      [=](Index row, Index i, Row<T> z) {
        Complex<T>* const out = y + row * bins;
        if (i == 0) {
          out[0] = {z[0].re + z[0].im, 0};
          out[half] = {z[0].re - z[0].im, 0};
          return;
        }
        const Complex<T> a = z[i] * T(0.5), b = conj(z[half - i]) * T(0.5);
        const Complex<T> odd = times_minus_i(a - b) * roots[i];
        out[i] = (a + b) + odd;
        out[half - i] = conj((a + b) - odd);
      });
}

// The real y[rows, n] from x[rows, n / 2 + 1]. The imaginary parts that a real signal cannot have are ignored.
template <class T>
JT_NOINLINE void irfft(Index rows, Index n, const Complex<T>* x, T* y, void* scratch) {
  using namespace fourier;
  if (rows == 0 || n == 0) return;
  const Index half = n / 2, bins = half + 1;
  const T scale = 1 / static_cast<T>(n);
  T* room = static_cast<T*>(scratch);
  if (n % 2 != 0) {
    return transform(
        rows, n, n, room,
        [=](Index row, Index i) {
          const Complex<T>* const in = x + row * bins;
          return i == 0 ? Complex<T>{in[0].re, 0} : i < bins ? conj(in[i]) : in[n - i];
        },
        [=](Index row, Index i, Row<T> z) { y[row * n + i] = scale * z[i].re; });
  }
  const Split<T> roots = Split<T>::take(room, half);
  fill_roots(half, n, roots);
  transform(
      rows, half, half, room,
      [=](Index row, Index i) {
        const Complex<T>* const in = x + row * bins;
        if (i == 0) return Complex<T>{in[0].re + in[half].re, in[half].re - in[0].re};
        const Complex<T> a = conj(in[i]), b = in[half - i];
        return (a + b) + times_minus_i(a - b) * roots[i];
      },
      [=](Index row, Index i, Row<T> z) {
        y[row * n + 2 * i] = scale * z[i].re;
        y[row * n + 2 * i + 1] = -scale * z[i].im;
      });
}

}  // namespace jt

#endif  // JAXTRANS_FFT_H
