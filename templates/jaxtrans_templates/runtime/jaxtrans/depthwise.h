// Convolutions in which each channel has a kernel of its own. The channels of a pixel fill the vector lanes.
#ifndef JAXTRANS_DEPTHWISE_H
#define JAXTRANS_DEPTHWISE_H

#include "jaxtrans/factors.h"

namespace jt {

// How windows slide along one axis of the images: `count` of them, `stride` apart from `start` on, each with `taps`
// that are `dilation` apart. What lies outside the images is zero.
struct Sliding {
  Index count, start, stride, taps, dilation;

  constexpr Sliding(int64_t count, int64_t start, int64_t stride, int64_t taps, int64_t dilation)
      : count(Index(count)), start(Index(start)), stride(Index(stride)), taps(Index(taps)), dilation(Index(dilation)) {}
};

namespace channelwise {

template <class T>
struct Convolution {
  const T* x;
  Axis images, rows, columns;
  Sliding down, across;
  Index channels;
  const T* kernel;
  T* y;
  Finish<T> finish;
};

// The vectors of a pixel that are read together. With many channels, pixels compete for the same sets of the cache, and
// the rest of a line would be gone by the next pass.
inline constexpr int vectors = simd::vector_bytes == 64 ? 1 : 2;

// `Pixels` neighbours in a row, whose windows start at `top` and `left`. Each weight is loaded once for them all.
// With `Taps`, the windows are squares of that side, with a `Stride` and no dilation, and each pixel is loaded once
// too.
template <int Pixels, int Taps, int Stride, bool MayOverhang, class T>
JT_INLINE void convolve_pixels(const Convolution<T>& p, const T* image, Index top, Index left, T* y) {
  using Vector = simd::Vector<T>;
  constexpr Index lanes = simd::lanes<T>;
  const Index channels = p.channels, step = p.columns.step;
  const Index height = Taps ? Taps : p.down.taps, width = Taps ? Taps : p.across.taps;
  // The last channels start earlier if they would be fewer.
  for (Index next = 0; next < channels; next += vectors * lanes) {
    const Index c = min(next, channels - vectors * lanes);
    simd::will_store<Pixels, vectors>(y + c, 2 * Pixels, channels);
    Vector sums[vectors][Pixels] = {};
    for (Index i = 0, row = top; i < height; ++i, row += p.down.dilation) {
      const T* const weights = p.kernel + i * width * channels + c;
      if (!JT_LIKELY(size_t(row) < size_t(p.rows.count))) {
        // Zero times an infinite weight is NaN, as in JAX.
        for (Index j = 0; j < width; ++j) {
          JT_UNROLL
          for (int k = 0; k < vectors * Pixels; ++k) {
            sums[k / Pixels][k % Pixels] += T(0) * simd::load<T>(weights + j * channels + k / Pixels * lanes);
          }
        }
        continue;
      }
      const T* const line = image + row * p.rows.step + c;
      const auto pixel = [&](Index column, int v) JT_INLINED {
        const bool is_inside = !MayOverhang || size_t(column) < size_t(p.columns.count);
        return is_inside ? simd::load<T>(line + column * step + v * lanes) : Vector{};
      };
      if constexpr (Taps > 0) {
        Vector taps[vectors][Taps];
        JT_UNROLL
        for (int k = 0; k < vectors * Taps; ++k) {
          taps[k % vectors][k / vectors] = simd::load<T>(weights + k / vectors * channels + k % vectors * lanes);
        }
        JT_UNROLL
        for (int offset = 0; offset < Stride * (Pixels - 1) + Taps; ++offset) {
          JT_UNROLL
          for (int v = 0; v < vectors; ++v) {
            const Vector x = pixel(left + offset, v);
            JT_UNROLL
            for (int k = 0; k < Pixels; ++k) {
              if (const int j = offset - k * Stride; j >= 0 && j < Taps) sums[v][k] += x * taps[v][j];
            }
          }
        }
      } else {
        for (Index j = 0; j < width; ++j) {
          JT_UNROLL
          for (int v = 0; v < vectors; ++v) {
            const Vector tap = simd::load<T>(weights + j * channels + v * lanes);
            JT_UNROLL
            for (int k = 0; k < Pixels; ++k) {
              sums[v][k] += pixel(left + j * p.across.dilation + k * p.across.stride, v) * tap;
            }
          }
        }
      }
    }
    JT_UNROLL
    for (int k = 0; k < vectors * Pixels; ++k) {
      simd::store(y + k / vectors * channels + c + k % vectors * lanes,
                  p.finish(sums[k % vectors][k / vectors], c + k % vectors * lanes));
    }
  }
}

template <int Pixels, int Taps, int Stride, class T>
JT_NOINLINE void convolve_row(const Convolution<T>& original, const T* image, Index top, T* y) {
  const Convolution<T> p = original;
  const Index reach = (Pixels - 1) * p.across.stride + (p.across.taps - 1) * p.across.dilation;
  for (Index next = 0; next < p.across.count; next += Pixels) {
    const Index column = min(next, p.across.count - Pixels), left = p.across.start + column * p.across.stride;
    if (left >= 0 && left + reach < p.columns.count) {
      convolve_pixels<Pixels, Taps, Stride, false>(p, image, top, left, y + column * p.channels);
    }
    else convolve_pixels<Pixels, Taps, Stride, true>(p, image, top, left, y + column * p.channels);
  }
}

template <class T>
JT_NOINLINE void convolve(const Convolution<T>& p) {
  constexpr int pixels = vectors == 1 ? 7 : 4;
  const bool is_usual = p.down.taps == 3 && p.across.taps == 3 && p.across.dilation == 1 && p.across.stride <= 2;
  const auto run = p.across.count < pixels ? convolve_row<1, 0, 0, T>
                   : !is_usual             ? convolve_row<pixels, 0, 0, T>
                   : p.across.stride == 1  ? convolve_row<pixels, 3, 1, T>
                                           : convolve_row<pixels, 3, 2, T>;
  const Index rows = p.images.count * p.down.count, row_size = p.across.count * p.channels;
  parallel_for({0, rows, double(rows * row_size) * double(p.down.taps * p.across.taps) > 1 << 17}, [&](Index i) {
    run(p, p.x + i / p.down.count * p.images.step, p.down.start + i % p.down.count * p.down.stride, p.y + i * row_size);
  });
}

}  // namespace channelwise

// y[image, row, column, channel] from kernel[tap down, tap across, channel], for at least 16 channels.
template <class T>
inline void depthwise(const Axis (&pixels)[3], const T* x, Sliding down, Sliding across, Index channels,
                      const T* kernel, T* y, detail::Same<Finish<T>> finish = {}) {
  channelwise::convolve<T>({x, pixels[0], pixels[1], pixels[2], down, across, channels, kernel, y, finish});
}

}  // namespace jt

#endif  // JAXTRANS_DEPTHWISE_H
