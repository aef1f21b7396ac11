! Fits a decay curve by gradient descent, with the gradient from JAX. Fails unless it finds the true curve.
program fit
  use, intrinsic :: iso_c_binding
  implicit none

  interface
    integer(c_int) function misfit_and_slope(curve, points, misfit, slope, count, workspace) bind(c)
      import
      integer(c_int64_t), value :: count
      ! Fortran stores by columns, so the axes of f32[count,2] are written in reverse.
      real(c_float), intent(in) :: curve(2), points(2, count)
      real(c_float), intent(out) :: misfit, slope(2)
      integer(c_int8_t), intent(inout) :: workspace(*)
    end function

    integer(c_size_t) function misfit_and_slope_workspace_bytes(count) bind(c)
      import
      integer(c_int64_t), value :: count
    end function
  end interface

  integer(c_int64_t), parameter :: count = 40
  real(c_float) :: points(2, count), curve(2), misfit, slope(2)
  integer(c_int8_t), allocatable :: workspace(:)
  integer :: i

  points(1, :) = [(0.1 * i, i = 0, int(count) - 1)]
  points(2, :) = 2.0 * exp(-0.7 * points(1, :))

  allocate (workspace(misfit_and_slope_workspace_bytes(count)))
  curve = 1.0
  do i = 1, 500
    if (misfit_and_slope(curve, points, misfit, slope, count, workspace) /= 0) error stop 2
    curve = curve - 0.3 * slope
  end do

  print '(a, f6.4, a, f6.4, a, es7.1)', 'height ', curve(1), ', rate ', curve(2), ', misfit ', misfit
  if (.not. all(abs(curve - [2.0, 0.7]) < 1e-3)) error stop 1
end program
