#include "jaxtrans/matmul.h"
#include "matrix.h"

using namespace reference;

// Small integers multiply exactly, so every path has to give the same result.
template <class T>
std::vector<T> integers(Index count) {
  std::vector<T> values(count);
  for (T& value : values) value = narrow<T>({std::round(4 * uniform()), std::round(4 * uniform())});
  return values;
}

template <class T>
void check(Index m, Index n, Index k, int variant) {
  const bool transpose_a = variant & 1, transpose_b = variant & 2;
  const Index gap = variant & 4 ? 3 : 0;
  const Index lda = (transpose_a ? m : k) + gap, ldb = (transpose_b ? k : n) + gap, ldc = n + gap;
  const std::vector<T> a = integers<T>((transpose_a ? k : m) * lda), b = integers<T>((transpose_b ? n : k) * ldb);
  std::vector<T> c(m * ldc, narrow<T>(0.5));
  jt::matmul(m, n, k, a.data(), lda, transpose_a, b.data(), ldb, transpose_b, c.data(), ldc);
  const auto view = [](const std::vector<T>& x, Index rows, Index columns, Index step, bool transposed) {
    const auto element = [&](Index i, Index j) { return exact(x[transposed ? j * step + i : i * step + j]); };
    return Matrix::of(rows, columns, element);
  };
  const Matrix product = view(a, m, k, lda, transpose_a) * view(b, k, n, ldb, transpose_b);
  const Matrix expected = Matrix::of(m, ldc, [&](Index i, Index j) { return j < n ? product(i, j) : 0.5; });
  expect(Matrix::from(m, ldc, c).is_near(expected, 0), "product", m, n, k * 10 + variant);
}

template <class T>
void check_shapes() {
  const Index sides[] = {0, 1, 2, 4, 7, 17, 33, 50};
  int variant = 0;
  for (const Index m : sides) {
    for (const Index n : sides) {
      for (const Index k : sides) {
        for (int form = 0; form < 4; ++form) check<T>(m, n, k, form + 4 * (++variant % 3 == 0));
      }
    }
  }
  const Index shapes[][3] = {{1, 1, 9001},   {1, 1100, 301}, {1100, 1, 301}, {3, 1030, 270}, {16, 270, 530},
                             {270, 16, 530}, {60, 1050, 16}, {250, 70, 270}, {5, 5, 20000}};
  for (const auto& [m, n, k] : shapes) {
    for (int form = 0; form < 4; ++form) check<T>(m, n, k, form + 4 * (++variant % 3 == 0));
  }
}

// Padding and repeated rows inside the kernels must not spread an infinity, or turn it into NaN.
void check_infinity_stays_put(Index m, Index n, Index k, bool transpose_b) {
  std::vector<float> a(m * k, 1), b(k * n, 1), c(m * n);
  a.back() = INFINITY;
  jt::matmul(m, n, k, a.data(), k, false, b.data(), transpose_b ? k : n, transpose_b, c.data(), n);
  for (Index i = 0; i < m * n; ++i) expect(c[i] == (i / n == m - 1 ? INFINITY : k), "infinity", m, n, k);
}

void check_long_sum(Index n, bool transpose_b) {
  const Index k = 1 << 18;
  const std::vector<float> a(k, 0.1f), b(k * n, 1);
  std::vector<float> c(n);
  jt::matmul<float>(1, n, k, a.data(), k, false, b.data(), transpose_b ? k : n, transpose_b, c.data(), n);
  expect(std::abs(c[0] / (0.1 * k) - 1) < 5e-5, "long sum", n, k, transpose_b);
}

// Weights that were packed ahead, or are narrow, give the same product; then a bias is added, and the sum clamped.
template <class W>
void check_weights(Index m, Index n, Index k) {
  const std::vector<float> a = integers<float>(m * k), wide = integers<float>(k * n), bias = integers<float>(n);
  std::vector<W> b, packed(k * jt::gemm::rounded_up(n, jt::gemm::panel<float>));
  for (const float x : wide) b.push_back(W(x));
  const jt::Axis terms[] = {{k, n}};
  jt::pack(terms, {n, 1}, b.data(), packed.data());
  const Matrix product = Matrix::from(m, k, a) * Matrix::from(k, n, wide);
  const Matrix expected =
      Matrix::of(m, n, [&](Index i, Index j) { return std::max(product(i, j).real() + bias[j], 0.0); });
  for (const W* const ahead : {packed.data(), static_cast<W*>(nullptr)}) {
    std::vector<float> c(m * n);
    jt::matmul_packed(m, n, k, a.data(), k, false, b.data(), n, false, ahead, c.data(), n, {bias.data(), 0, INFINITY});
    expect(Matrix::from(m, n, c).is_near(expected, 0), "weights", m, n, k);
  }
}

int main() {
  for (const Index m : {1, 5, 29}) {
    for (const Index n : {3, 70}) {
      check_weights<float>(m, n, 300);
      check_weights<jt::bfloat16>(m, n, 37);
      check_weights<int8_t>(m, n, 1100);
    }
  }
  check_shapes<float>();
  check_shapes<double>();
  check_shapes<jt::Complex<float>>();
  check<jt::Complex<double>>(20, 31, 42, 1);
  for (const bool transpose_b : {false, true}) {
    for (const Index m : {2, 7, 70}) check_infinity_stays_put(m, 61, 67, transpose_b);
    for (const Index n : {1, 16}) check_long_sum(n, transpose_b);
  }
  return exit_status();
}
