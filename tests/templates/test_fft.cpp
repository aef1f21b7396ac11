#include "jaxtrans/fft.h"
#include "matrix.h"

using namespace reference;

// By the definition, with more precision than double where the machine has it.
Matrix transformed(const Matrix& x) {
  using Wide = std::complex<long double>;
  const Index n = x.columns;
  std::vector<Wide> roots(n);
  for (Index i = 0; i < n; ++i) roots[i] = std::polar(1.0L, -2 * std::acos(-1.0L) * i / n);
  return Matrix::of(x.rows, n, [&](Index row, Index j) {
    Wide sum = 0;
    for (Index i = 0; i < n; ++i) sum += Wide(x(row, i)) * roots[i * j % n];
    return Exact(sum);
  });
}

Index scratch_size(Index rows, Index n) {
  Index rest = n;
  for (Index factor = 2; factor <= 31; ++factor) {
    while (rest % factor == 0) rest /= factor;
  }
  return n + (2 + 2 * std::min<Index>(rows, 32)) * (rest == 1 ? n : 4 * n);
}

template <class T>
void check(Index rows, Index n) {
  using Complex = jt::Complex<T>;
  Scratch<Complex> scratch(scratch_size(rows, n));
  const double error = 2 * epsilon<T> * std::log2(4.0 * n), spectrum_error = error * std::sqrt(n);

  const std::vector<Complex> x = random<Complex>(rows * n);
  std::vector<Complex> y(rows * n);
  jt::fft(rows, n, x.data(), y.data(), false, scratch.data());
  expect(Matrix::from(rows, n, y).is_near(transformed(Matrix::from(rows, n, x)), spectrum_error), "fft", rows, n);
  jt::fft(rows, n, y.data(), y.data(), true, scratch.data());
  expect(Matrix::from(rows, n, y).is_near(Matrix::from(rows, n, x), error), "inverse fft", rows, n);

  const Index bins = n / 2 + 1;
  const std::vector<T> signal = random<T>(rows * n);
  std::vector<Complex> spectrum(rows * bins);
  jt::rfft(rows, n, signal.data(), spectrum.data(), scratch.data());
  const Matrix expected = Matrix::of(rows, bins, transformed(Matrix::from(rows, n, signal)));
  expect(Matrix::from(rows, bins, spectrum).is_near(expected, spectrum_error), "rfft", rows, n);
  for (Index row = 0; row < rows; ++row) spectrum[row * bins].im = spectrum[row * bins + (n % 2 ? 0 : n / 2)].im = 9;
  std::vector<T> restored(rows * n);
  jt::irfft(rows, n, spectrum.data(), restored.data(), scratch.data());
  expect(Matrix::from(rows, n, restored).is_near(Matrix::from(rows, n, signal), error), "irfft", rows, n);
}

void check_nan_stays_in_its_row() {
  const Index rows = 5, n = 12, bins = 7;
  std::vector<float> x = random<float>(rows * n);
  x[2 * n + 3] = NAN;
  std::vector<jt::Complex<float>> y(rows * bins);
  jt::rfft(rows, n, x.data(), y.data(), Scratch<jt::Complex<float>>(scratch_size(rows, n)).data());
  for (Index i = 0; i < rows * bins; ++i) expect(std::isnan(y[i].re) == (i / bins == 2), "NaN", rows, n, i);
}

template <class T>
void check_all() {
  for (Index n = 1; n <= 80; ++n) check<T>(n % 4, n), check<T>(1, n);
  for (const Index n : {625, 899, 1009, 1024, 1155, 1202}) check<T>(1, n);
  for (const Index n : {37, 60, 128}) check<T>(75, n);
}

int main() {
  check_all<float>();
  check_all<double>();
  check_nan_stays_in_its_row();
  return exit_status();
}
