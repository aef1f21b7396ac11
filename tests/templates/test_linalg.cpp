#include "jaxtrans/linalg.h"
#include "matrix.h"

using namespace reference;

template <class T>
double tolerance(Index m, Index n) {
  return 8 * epsilon<T> * static_cast<double>(m + n);
}

template <class T>
bool all_nan(const std::vector<T>& values) {
  return std::all_of(values.begin(), values.end(), [](T value) { return std::isnan(exact(value).real()); });
}

template <class T>
bool is_orthonormal(const Matrix& q) {
  return (q.adjoint() * q).is_near(Matrix::identity(q.columns), tolerance<T>(q.rows, q.columns));
}

template <class R>
Matrix diagonal(Index m, Index n, const std::vector<R>& values) {
  return Matrix::of(m, n, [&](Index i, Index j) { return i == j ? values[i] : 0; });
}

// The other triangle is NaN, which shows if it is read.
template <class T>
std::vector<T> one_triangle(const Matrix& a, bool lower) {
  const auto element = [&](Index i, Index j) { return i == j || (i > j) == lower ? a(i, j) : NAN; };
  return Matrix::of(a.rows, a.rows, element).template stored<T>();
}

template <class T>
void check_cholesky(Index n) {
  const Matrix x = Matrix::from(n, n + 3, random<T>(n * (n + 3))), a = x * x.adjoint();
  std::vector<T> stored = one_triangle<T>(a, true), l(n * n);
  jt::cholesky(n, stored.data(), l.data());
  const Matrix factor = Matrix::from(n, n, l);
  expect((factor * factor.adjoint()).is_near(a, tolerance<T>(n, n)), "cholesky", n, n);
  if (n > 0) stored.back() = narrow<T>(-1);
  jt::cholesky(n, stored.data(), l.data());
  for (Index i = 0; i < n; ++i) {
    for (Index j = i + 1; j < n; ++j) {
      expect(l[i * n + j] == T{}, "cholesky is zero above the diagonal", n, n);
      l[i * n + j] = l[j * n + i];
    }
  }
  expect(all_nan(l), "cholesky of an indefinite matrix", n, n);
}

template <class T>
void check_lu(const Matrix& a, double scale) {
  const Index m = a.rows, n = a.columns, k = std::min(m, n);
  std::vector<T> factors = a.stored<T>();
  std::vector<int32_t> pivots(k), permutation(m);
  jt::lu(m, n, factors.data(), factors.data(), pivots.data(), permutation.data(), Scratch<T>(m * n).data());
  const Matrix f = Matrix::from(m, n, factors);
  const Matrix l = Matrix::of(m, k, [&](Index i, Index j) { return i > j ? f(i, j) : i == j; });
  const Matrix u = Matrix::of(k, n, [&](Index i, Index j) { return i <= j ? f(i, j) : 0; });
  const Matrix permuted = Matrix::of(m, n, [&](Index i, Index j) { return a(permutation[i], j); });
  expect((l * u).is_near(permuted, scale * tolerance<T>(m, n)), "lu", m, n);
  expect(l.is_near(Matrix::of(m, k, [](Index, Index) { return 0; }), 1.42), "lu takes the largest pivot", m, n);
  for (Index i = k - 1; i >= 0; --i) std::swap(permutation[i], permutation[pivots[i]]);
  expect(std::is_sorted(permutation.begin(), permutation.end()), "lu's pivots", m, n);
}

template <class T>
void check_triangular_solve(Index m, Index n, int flags) {
  const bool left = flags & 1, lower = flags & 2, transpose = flags & 4, conjugate = flags & 8, unit = flags & 16;
  const Index side = left ? m : n;
  std::vector<T> a = random<T>(side * side, 1.0 / static_cast<double>(side + 1)), b = random<T>(m * n), x(m * n);
  for (Index i = 0; i < side; ++i) a[i * side + i] = narrow<T>({2 + uniform(), uniform()});
  jt::triangular_solve(m, n, a.data(), b.data(), x.data(), left, lower, transpose, conjugate, unit);
  const Matrix t = Matrix::of(side, side, [&](Index i, Index j) {
    if (transpose) std::swap(i, j);
    const Exact value = i == j && unit ? 1 : i == j || (i > j) == lower ? exact(a[i * side + j]) : 0;
    return conjugate ? std::conj(value) : value;
  });
  const Matrix solution = Matrix::from(m, n, x), product = left ? t * solution : solution * t;
  expect(product.is_near(Matrix::from(m, n, b), tolerance<T>(m, n)), "triangular_solve", m, n, flags);
}

template <class T>
void check_qr(const Matrix& a, double scale) {
  const Index m = a.rows, n = a.columns, k = std::min(m, n);
  std::vector<T> factors = a.stored<T>(), taus(k);
  jt::geqrf(m, n, factors.data(), factors.data(), taus.data(), Scratch<T>(m * n + 32 * n).data());
  const Matrix f = Matrix::from(m, n, factors);
  for (const Index p : {k, m}) {
    std::vector<T> q = Matrix::of(m, p, [&](Index i, Index j) { return j < n ? f(i, j) : 5; }).template stored<T>();
    jt::householder_product(m, p, k, q.data(), taus.data(), q.data(), Scratch<T>(m * p + 32 * p).data());
    const Matrix r = Matrix::of(p, n, [&](Index i, Index j) { return i <= j ? f(i, j) : 0; });
    expect(is_orthonormal<T>(Matrix::from(m, p, q)), "q is orthonormal", m, n, p);
    expect((Matrix::from(m, p, q) * r).is_near(a, scale * tolerance<T>(m, n)), "qr", m, n, p);
  }
}

template <class T>
void check_eigh(const Matrix& x, double scale, bool lower) {
  const Index n = x.rows;
  const Matrix a = Matrix::of(n, n, [&](Index i, Index j) { return x(i, j) + std::conj(x(j, i)); });
  std::vector<T> vectors(n * n);
  std::vector<jt::RealOf<T>> values(n);
  Scratch<T> scratch(5 * n * n + 50 * n + 8);
  jt::eigh(n, one_triangle<T>(a, lower).data(), lower, vectors.data(), values.data(), scratch.data());
  const Matrix v = Matrix::from(n, n, vectors);
  expect(is_orthonormal<T>(v) && std::is_sorted(values.begin(), values.end()), "eigh's form", n, n, lower);
  expect((v * diagonal(n, n, values) * v.adjoint()).is_near(a, scale * tolerance<T>(n, n)), "eigh", n, n, lower);
}

Index svd_scratch(Index m, Index n, Index p, Index q) {
  const Index k = std::min(m, n);
  return 2 * m * n + m * p + q * n + 7 * k * k + 212 * k + 32 * (p + q) + m + n;
}

template <class T>
void check_svd(const Matrix& a, double scale, bool full) {
  const Index m = a.rows, n = a.columns, k = std::min(m, n), p = full ? m : k, q = full ? n : k;
  std::vector<T> stored = a.stored<T>(), u(m * p), vh(q * n);
  std::vector<jt::RealOf<T>> values(k), alone(k);
  Scratch<T> scratch(svd_scratch(m, n, p, q));
  jt::svd(m, n, stored.data(), full, values.data(), u.data(), vh.data(), scratch.data());
  jt::singular_values(m, n, stored.data(), alone.data(), Scratch<T>(svd_scratch(m, n, 0, 0)).data());
  const Matrix left = Matrix::from(m, p, u), right = Matrix::from(q, n, vh);
  const double limit = scale * tolerance<T>(m, n);
  expect(is_orthonormal<T>(left) && is_orthonormal<T>(right.adjoint()), "svd's vectors", m, n, full);
  expect(std::is_sorted(values.rbegin(), values.rend()) && (k == 0 || values.back() >= 0), "svd's order", m, n, full);
  expect((left * diagonal(p, q, values) * right).is_near(a, limit), "svd", m, n, full);
  expect(diagonal(k, k, alone).is_near(diagonal(k, k, values), limit), "singular_values", m, n);
  if (k == 0) return;
  stored.back() = narrow<T>(INFINITY);
  jt::svd(m, n, stored.data(), full, values.data(), u.data(), vh.data(), scratch.data());
  expect(all_nan(values) && all_nan(u) && all_nan(vh), "svd of infinity", m, n, full);
}

template <class T>
void check_factorizations(const Matrix& a, double scale) {
  check_lu<T>(a, scale);
  check_qr<T>(a, scale);
  for (const bool flag : {false, true}) {
    check_svd<T>(a, scale, flag);
    if (a.rows == a.columns) check_eigh<T>(a, scale, flag);
  }
}

template <class T>
void check_all() {
  const Index sides[] = {0, 1, 2, 5, 13, 37};
  const double huge = std::pow(std::numeric_limits<jt::RealOf<T>>::max(), 0.7);
  for (const Index m : sides) {
    check_cholesky<T>(m);
    for (const Index n : sides) {
      for (int flags = 0; flags < 32; ++flags) check_triangular_solve<T>(m, n, flags);
      for (const double scale : {1.0, huge, 1 / huge, 0.0}) {
        check_factorizations<T>(Matrix::from(m, n, random<T>(m * n, scale)), scale);
      }
      check_factorizations<T>(Matrix::of(m, n, [](Index, Index) { return 1; }), 1);
      check_factorizations<T>(Matrix::of(m, n, [](Index i, Index j) { return i == j + 1; }), 1);
      check_factorizations<T>(Matrix::of(m, n, [](Index i, Index j) { return 1.0 / double(i + j + 1); }), 1);
    }
  }
}

// These span several strips and leaves of the blocked routines.
template <class T>
void check_large() {
  check_cholesky<T>(211);
  for (const auto& [m, n] : {std::pair<Index, Index>{205, 205}, {110, 40}, {40, 215}}) {
    check_lu<T>(Matrix::from(m, n, random<T>(m * n)), 1);
  }
  for (int flags = 0; flags < 8; ++flags) check_triangular_solve<T>(101, 99, flags);
}

// The second block is 1e-12 of the first, and its eigenvalues keep all their digits.
template <class T>
void check_eigenvalues_of_mixed_scales() {
  const T a[] = {2e12, 1e12, 0, 0, 1e12, 2e12, 0, 0, 0, 0, 2, 1, 0, 0, 1, 2}, expected[] = {1, 3, 1e12, 3e12};
  T values[4];
  jt::eigenvalues(4, a, true, values, Scratch<T>(5 * 16 + 50 * 4 + 8).data());
  for (Index i = 0; i < 4; ++i) {
    expect(std::abs(values[i] / expected[i] - 1) < tolerance<T>(1, 1), "mixed scales", i, i);
  }
}

int main() {
  check_large<float>();
  check_large<double>();
  check_eigenvalues_of_mixed_scales<float>();
  check_eigenvalues_of_mixed_scales<double>();
  check_all<float>();
  check_all<double>();
  check_all<jt::Complex<float>>();
  check_all<jt::Complex<double>>();
  return exit_status();
}
