// Convolutions with 3 by 3 kernels by Winograd's method: a tile of 4 by 4 pixels takes 36 products in the place of 144,
// and one of 2 by 2 takes 16 in the place of 36.
//
// The method mixes the pixels of a tile, and rounds each in its own way. So wherever that could show, a tile is
// computed directly: near NaN, inf or a far larger pixel, where equal pixels must give equal results, and for weights
// with so few digits that JAX's result may be exact.
#ifndef JAXTRANS_WINOGRAD_H
#define JAXTRANS_WINOGRAD_H

#include "jaxtrans/contraction.h"

namespace jt {
namespace winograd {

using gemm::panel;
using gemm::pieces;
using gemm::rounded_up;

// The tiles and the features that are in the cache together.
inline constexpr Index block_tiles = 30, group_features = 64;
// Beyond this size, a transform or a product might overflow where the convolution does not.
inline constexpr double largest_number = 1e15;
// The least that a pixel's window has of the magnitude of its tile. On even data it has a quarter.
inline constexpr double least_share = 1.0 / 64;

// The three maps along one axis. They interpolate at 0, at infinity and at the points named.
template <int Side, class T>
struct Maps;

template <class T>
struct Maps<2, T> {
  template <class V>
  static JT_INLINE void pixels(const V (&x)[4], V (&y)[4]) {
    y[0] = x[0] - x[2], y[1] = x[1] + x[2], y[2] = x[2] - x[1], y[3] = x[3] - x[1];
  }

  template <class V>
  static JT_INLINE void taps(const V (&w)[3], V (&y)[4]) {
    y[0] = w[0], y[1] = T(0.5) * (w[0] + w[2] + w[1]), y[2] = T(0.5) * (w[0] + w[2] - w[1]), y[3] = w[2];
  }

  template <class V>
  static JT_INLINE void results(const V (&m)[4], V (&y)[2]) { y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3]; }
};

template <class T>
struct Maps<4, T> {
  // Plus and minus these lose fewer digits than 1 and 2 do.
  static constexpr T p = 0.625, q = 1.5, pp = p * p, qq = q * q;

  template <class V>
  static JT_INLINE void pixels(const V (&x)[6], V (&y)[6]) {
    const V even_p = x[4] - qq * x[2], odd_p = x[3] - qq * x[1], even_q = x[4] - pp * x[2], odd_q = x[3] - pp * x[1];
    y[0] = even_p - pp * (x[2] - qq * x[0]), y[5] = x[5] - qq * x[3] - pp * odd_p;
    y[1] = even_p + p * odd_p, y[2] = even_p - p * odd_p;
    y[3] = even_q + q * odd_q, y[4] = even_q - q * odd_q;
  }

  template <class V>
  static JT_INLINE void taps(const V (&w)[3], V (&y)[6]) {
    constexpr T at_0 = 1 / (pp * qq), at_p = 1 / (2 * pp * (pp - qq)), at_q = 1 / (2 * qq * (qq - pp));
    y[0] = at_0 * w[0], y[5] = w[2];
    y[1] = at_p * (w[0] + pp * w[2] + p * w[1]), y[2] = at_p * (w[0] + pp * w[2] - p * w[1]);
    y[3] = at_q * (w[0] + qq * w[2] + q * w[1]), y[4] = at_q * (w[0] + qq * w[2] - q * w[1]);
  }

  template <class V>
  static JT_INLINE void results(const V (&m)[6], V (&y)[4]) {
    const V even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
    y[0] = m[0] + even_p + even_q, y[1] = p * odd_p + q * odd_q;
    y[2] = pp * even_p + qq * even_q, y[3] = m[5] + pp * p * odd_p + qq * q * odd_q;
  }
};

// Applies `map` down the columns and then along the rows of a square of vectors.
template <int From, int To, class V, class Map, class Read, class Write>
JT_INLINE void both_ways(const Map& map, const Read& read, const Write& write) {
  V middle[To][From];
  for (int j = 0; j < From; ++j) {
    V column[From], mapped[To];
    JT_UNROLL
    for (int i = 0; i < From; ++i) column[i] = read(i, j);
    map(column, mapped);
    JT_UNROLL
    for (int i = 0; i < To; ++i) middle[i][j] = mapped[i];
  }
  for (int i = 0; i < To; ++i) {
    V mapped[To];
    map(middle[i], mapped);
    JT_UNROLL
    for (int j = 0; j < To; ++j) write(i, j, mapped[j]);
  }
}

// A transformed kernel is a line whose first number says whether it may be used, and then for each group of features
// and each point the packed matrix from channels to those features.
template <int Side, class T>
struct Transformed {
  static constexpr Index points = (Side + 2) * (Side + 2);
  Index channels, features;

  Index width(Index group) const { return min(group_features, rounded_up(features - group, panel<T>)); }
  Index at(Index group, Index point) const { return panel<T> + (points * group + point * width(group)) * channels; }
};

template <int Side, class T>
void transform_kernel(const gemm::Right<T>& kernel, T* to) {
  using Vector = simd::Vector<T>;
  using Bits = detail::Unsigned<T>;
  const Transformed<Side, T> layout = {kernel.terms.size() / 9, kernel.columns.count};
  constexpr Index depth = 16, size = depth * panel<T>;
  Bits digits = 0;
  bool is_moderate = true;
  for (Index j = 0; j < layout.features; j += panel<T>) {
    const Index group = j / group_features * group_features, columns = min(panel<T>, layout.features - j);
    for (Index c = 0; c < layout.channels; c += depth) {
      const Index rows = min(depth, layout.channels - c);
      T taps[9][size];
      for (Index tap = 0; tap < 9; ++tap) {
        gemm::copy_panels<panel<T>>(kernel, tap * layout.channels + c, rows, j, columns, taps[tap]);
        int large = 0;
        for (Index i = 0; i < rows * panel<T>; ++i) {
          digits |= detail::bits(taps[tap][i]), large |= !(abs(taps[tap][i]) < T(largest_number));
        }
        is_moderate &= !large;
      }
      T* const first = to + layout.at(group, 0) + (j - group) * layout.channels + c * panel<T>;
      const Index step = layout.width(group) * layout.channels;
      for (Index i = 0; i < rows * panel<T>; i += simd::lanes<T>) {
        both_ways<3, Side + 2, Vector>([](auto& from, auto& into) JT_INLINED { Maps<Side, T>::taps(from, into); },
                                       [&](int y, int x) JT_INLINED { return simd::load<T>(taps[3 * y + x] + i); },
                                       [&](int y, int x, Vector v)
                                           JT_INLINED { simd::store(first + (y * (Side + 2) + x) * step + i, v); });
      }
    }
  }
  const bool has_many_digits = digits << (detail::width<T> - detail::mantissa_bits<T> / 2) != 0;
  to[0] = is_moderate && has_many_digits;
}

template <class T>
struct Convolution {
  // The channels of a pixel are neighbours. Zeros lie around the images, from which the first window starts `top`
  // above and `left` before.
  const T* x;
  Axis images, rows, columns;
  Index top, left;
  gemm::Right<T> kernel;
  const T* transformed;
  T* y;
  Index height, width;
  Finish<T> finish;
};

// Computes some features of a block of tiles.
template <int Side, class T>
class Tiles {
 public:
  static constexpr Index span = Side + 2, points = span * span;

  static Index scratch_size(Index channels) {
    return (points * block_tiles + 1) * (rounded_up(channels, panel<T>) + group_features + 2 * panel<T>);
  }

  Tiles(const Convolution<T>& p, void* scratch)
      : p_(p),
        layout_{p.kernel.terms.size() / 9, p.kernel.columns.count},
        pitch_(rounded_up(layout_.channels, panel<T>)),
        zeros_(static_cast<T*>(scratch)),
        inputs_(zeros_ + pitch_),
        products_(inputs_ + points * input_step()) {
    JT_BUILTIN(memset)(zeros_, 0, size_t(pitch_) * sizeof(T));
  }

  void run(Index first, Index end, Index first_feature, Index end_feature) {
    const bool may_mix = p_.transformed && p_.transformed[0] != 0;
    Place mixed[block_tiles], direct[block_tiles];
    Index mixed_count = 0, direct_count = 0;
    for (Index tile = first; tile < end; ++tile) {
      const Place place = place_of(tile);
      const Pixels pixels = pixels_of(place);
      if (may_mix && suits(pixels, place)) transform(pixels, mixed_count), mixed[mixed_count++] = place;
      else direct[direct_count++] = place;
    }
    for (Index group = first_feature; group < end_feature && mixed_count; group += group_features) {
      multiply(mixed_count, group, group + group_features < end_feature);
      for (Index k = 0; k < mixed_count; ++k) transform_back(k, mixed[k], group);
    }
    if (direct_count) convolve_directly(direct, direct_count, first_feature, end_feature);
  }

 private:
  using Vector = simd::Vector<T>;
  static constexpr Index lanes = simd::lanes<T>;

  // Of a tile's first result.
  struct Place {
    Index image, row, column;
  };

  struct Pixels {
    const T* at[span][span];
  };

  // Between the matrices of two points. The odd line keeps them off each other's sets of the cache.
  Index input_step() const { return block_tiles * pitch_ + panel<T>; }
  static constexpr Index product_step = block_tiles * group_features + panel<T>;

  Place place_of(Index tile) const {
    const Index across = pieces(p_.width, Side), down = pieces(p_.height, Side);
    return {tile / across / down, tile / across % down * Side, tile % across * Side};
  }

  Pixels pixels_of(Place place) const {
    Pixels pixels;
    for (Index i = 0; i < span; ++i) {
      for (Index j = 0; j < span; ++j) {
        const Index row = place.row + i - p_.top, column = place.column + j - p_.left;
        const bool is_inside = size_t(row) < size_t(p_.rows.count) && size_t(column) < size_t(p_.columns.count);
        pixels.at[i][j] =
            is_inside ? p_.x + place.image * p_.images.step + row * p_.rows.step + column * p_.columns.step : zeros_;
      }
    }
    return pixels;
  }

  T* result_at(Place place, Index i, Index j) const {
    const bool is_inside = place.row + i < p_.height && place.column + j < p_.width;
    return is_inside
               ? p_.y + ((place.image * p_.height + place.row + i) * p_.width + place.column + j) * layout_.features
               : nullptr;
  }

  // A last vector that would be shorter starts earlier.
  template <class Body>
  static JT_INLINE void for_vectors(Index first, Index end, const Body& body) {
    for (Index c = first; c < end; c += lanes) body(min(c, end - lanes));
  }

  bool suits(const Pixels& pixels, Place place) const {
    T size[span][span], total = 0;
    for (Index i = 0; i < span; ++i) {
      Vector sums[span] = {};
      for_vectors(0, layout_.channels, [&](Index c) JT_INLINED {
        JT_UNROLL
        for (Index j = 0; j < span; ++j) sums[j] += simd::abs<T>(simd::load<T>(pixels.at[i][j] + c));
      });
      JT_UNROLL
      for (Index j = 0; j < span; ++j) total += size[i][j] = simd::total<T>(sums[j]);
    }
    bool fits = total < T(largest_number);
    for (Index i = 0; i < Side; ++i) {
      T column[span];
      for (Index j = 0; j < span; ++j) column[j] = size[i][j] + size[i + 1][j] + size[i + 2][j];
      for (Index j = 0; j < Side; ++j) {
        const bool is_kept = (place.row + i < p_.height) & (place.column + j < p_.width);
        const bool is_faint = column[j] + column[j + 1] + column[j + 2] < T(least_share) * total;
        const T centre = size[i + 1][j + 1];
        const bool is_flat = (centre != 0) & ((centre == size[i][j + 1]) | (centre == size[i + 1][j]) |
                                              (centre == size[i + 2][j + 1]) | (centre == size[i + 1][j + 2]));
        fits &= !(is_kept & (is_faint | is_flat));
      }
    }
    return fits;
  }

  void transform(const Pixels& pixels, Index slot) {
    const Index step = input_step();
    T* const to = inputs_ + slot * pitch_;
    for_vectors(0, layout_.channels, [&](Index c) JT_INLINED {
      both_ways<span, span, Vector>([](auto& from, auto& into) JT_INLINED { Maps<Side, T>::pixels(from, into); },
                                    [&](int i, int j) JT_INLINED { return simd::load<T>(pixels.at[i][j] + c); },
                                    [&](int i, int j, Vector v)
                                        JT_INLINED { simd::store(to + (i * span + j) * step + c, v); });
    });
  }

  // The transformed kernel is read from its start to its end, so what is wanted next is always what follows.
  void multiply(Index count, Index group, bool has_next_group) {
    constexpr Index tile_width = max<Index>(panel<T>, gemm::tile_vectors(gemm::tile_rows) * lanes);
    const Index channels = layout_.channels, width = layout_.width(group);
    const Index columns = Side == 4 || channels <= 64 ? width : tile_width;
    Index offsets[block_tiles];
    for (Index k = 0; k < count; ++k) offsets[k] = k * pitch_;
    // The map back multiplies the error of a sum, so sums are made in short blocks.
    const Index depth = Side == 2 ? 128 : 32;
    for (Index point = 0; point < points; ++point) {
      for (Index j = 0; j < width; j += columns) {
        const Index used = min(columns, width - j);
        const bool has_next = has_next_group || point + 1 < points || j + used < width;
        const gemm::View<T> c = {products_ + point * product_step + j, group_features, 1};
        const T* const b = p_.transformed + layout_.at(group, point) + j * channels;
        for (Index l = 0; l < channels; l += depth) {
          const gemm::Run run = {l, min(depth, channels - l)};
          const gemm::Prefetcher next =
              gemm::prefetcher(b + (has_next ? used * (channels + l) : 0), has_next, used * run.length, 0);
          gemm::multiply_rows<T, T>(
              {inputs_ + point * input_step(), offsets, &run, &run + 1, 1, b + l * panel<T>, panel<T>,
               channels * panel<T>, c, used, l ? gemm::Update::add : gemm::Update::set, next},
              count);
        }
      }
    }
  }

  void transform_back(Index slot, Place place, Index group) {
    const Index count = min(group_features, layout_.features - group);
    T spare[group_features], *to[Side][Side];
    for (Index i = 0; i < Side; ++i) {
      for (Index j = 0; j < Side; ++j) to[i][j] = result_at(place, i, j) ? result_at(place, i, j) + group : spare;
    }
    const T* const from = products_ + slot * group_features;
    const auto back = [&](Index f, const auto& write) JT_INLINED {
      both_ways<span, Side, Vector>(
          [](auto& m, auto& into) JT_INLINED { Maps<Side, T>::results(m, into); },
          [&](int i, int j) JT_INLINED { return simd::load<T>(from + (i * span + j) * product_step + f); }, write);
    };
    const Finish<T> finish = p_.finish.from(group);
    Index f = 0;
    for (; f + lanes <= count; f += lanes) {
      back(f, [&](int i, int j, Vector v) JT_INLINED { simd::store(to[i][j] + f, finish(v, f)); });
    }
    if (f == count) return;
    back(f, [&](int i, int j, Vector v) {
      JT_BUILTIN(memcpy)(to[i][j] + f, &v, size_t(count - f) * sizeof(T));
      finish.from(f).apply(1, count - f, to[i][j] + f, 0);
    });
  }

  JT_NOINLINE void convolve_directly(const Place* places, Index count, Index first_feature, Index end_feature) {
    const Index channels = layout_.channels;
    T* next = inputs_;
    for (Index k = 0; k < count; ++k) {
      const Pixels pixels = pixels_of(places[k]);
      for (Index point = 0; point < points; ++point, next += channels) {
        gemm::copy_row(pixels.at[point / span][point % span], next, channels);
      }
    }
    const Axis results[] = {{count, points * channels}, {Side, span * channels}, {Side, channels}};
    const Axis window[] = {{3, span * channels}, {3 * channels, 1}};
    // So many rows that the product is planned alike, and so rounds alike, for any number of tiles.
    constexpr Index rows = block_tiles * Side * Side;
    for (Index group = first_feature; group < end_feature; group += group_features) {
      const Index columns = min(group_features, layout_.features - group);
      gemm::Right<T> kernel = p_.kernel;
      kernel.data += group * kernel.columns.step, kernel.columns.count = columns;
      const gemm::Contraction<T> product = {
          rows, columns, 9 * channels, {inputs_, results, window}, kernel, {products_, group_features, 1}};
      gemm::multiply_block(product, {0, count * Side * Side, 0, columns});
      p_.finish.from(group).apply(count * Side * Side, columns, products_, group_features);
      for (Index row = 0; row < count * Side * Side; ++row) {
        T* const to = result_at(places[row / (Side * Side)], row / Side % Side, row % Side);
        if (to) gemm::copy_row(products_ + row * group_features, to + group, columns);
      }
    }
  }

  const Convolution<T>& p_;
  const Transformed<Side, T> layout_;
  const Index pitch_;
  T *const zeros_, *const inputs_, *const products_;
};

// Threads share out the tiles, or the features where there are few tiles and many weights.
template <int Side, class T>
void convolve_tiles(const Convolution<T>& p, void* scratch) {
  const Index tiles = p.images.count * pieces(p.height, Side) * pieces(p.width, Side),
              features = p.kernel.columns.count;
  const Index threads = threads::are_free() ? thread_count() : 1, groups = pieces(features, group_features);
  Index blocks = pieces(tiles, block_tiles);
  const Index slices =
      blocks < 2 * threads ? min(groups, pieces(2 * threads, blocks) / 2 + (blocks > 1 && blocks % threads)) : 1;
  if (slices == 1 && tiles >= threads * 2 * gemm::tile_rows) blocks = rounded_up(blocks, threads);
  const Scratch own = {scratch, Tiles<Side, T>::scratch_size(p.kernel.terms.size() / 9) * Index(sizeof(T))};
  parallel_for({0, blocks * slices}, own, [&](Index i, void* memory) {
    const Index block = i % blocks, slice = i / blocks;
    Tiles<Side, T>(p, memory).run(tiles * block / blocks, tiles * (block + 1) / blocks,
                                  groups * slice / slices * group_features,
                                  min(features, groups * (slice + 1) / slices * group_features));
  });
}

template <class T>
JT_NOINLINE void convolve(Index side, const Convolution<T>& p, void* scratch) {
  side == 2 ? convolve_tiles<2>(p, scratch) : convolve_tiles<4>(p, scratch);
}

template <class T>
JT_NOINLINE void transform(Index side, const gemm::Right<T>& kernel, T* to) {
  side == 2 ? transform_kernel<2>(kernel, to) : transform_kernel<4>(kernel, to);
}

}  // namespace winograd

// Transforms a kernel for tiles of `side` 2 or 4. Its taps run over 3 by 3 by the channels. `transformed` has room for
// (side + 2)^2 packed matrices from channels to features, and for 64 bytes more.
template <class T, int Taps>
inline void winograd_kernel(Index side, const Axis (&taps)[Taps], Axis features, const T* kernel, T* transformed) {
  winograd::transform<T>(side, {kernel, taps, features}, transformed);
}

// y[image, row, column, feature], which is `height` by `width`, from images of at least 16 channels. `transformed` is
// null, or is what `winograd_kernel` made.
template <class T, int Taps>
inline void winograd_convolve(Index side, const Axis (&pixels)[3], Index top, Index left, const T* x,
                              const Axis (&taps)[Taps], Axis features, const T* kernel,
                              const detail::Same<T>* transformed, T* y, Index height, Index width,
                              detail::Same<Finish<T>> finish, void* scratch) {
  winograd::convolve<T>(
      side,
      {x, pixels[0], pixels[1], pixels[2], top, left, {kernel, taps, features}, transformed, y, height, width, finish},
      scratch);
}

}  // namespace jt

#endif  // JAXTRANS_WINOGRAD_H
