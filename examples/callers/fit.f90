! Fits a decay curve by gradient descent, with the gradient from JAX. Fails unless it finds the true curve.
program fit
  use misfit_and_slope_module
  implicit none

  integer, parameter :: count = 40
  real :: points(count, 2), curve(2), misfit, slope(2)
  integer :: i, status

  points(:, 1) = [(0.1 * i, i = 0, count - 1)]
  points(:, 2) = 2.0 * exp(-0.7 * points(:, 1))

  curve = 1.0
  do i = 1, 500
    status = misfit_and_slope(curve, points, misfit, slope)
    if (status /= 0) error stop misfit_and_slope_message(status)
    curve = curve - 0.3 * slope
  end do

  print '(a, f6.4, a, f6.4, a, es7.1)', 'height ', curve(1), ', rate ', curve(2), ', misfit ', misfit
  if (.not. all(abs(curve - [2.0, 0.7]) < 1e-3)) error stop 1
end program
