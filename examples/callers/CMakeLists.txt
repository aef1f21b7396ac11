# JAX functions called from C, from Fortran and from firmware. docs/shipping.md has the commands.
cmake_minimum_required(VERSION 3.21)
project(callers LANGUAGES C CXX)
enable_testing()

add_subdirectory(../.. jaxtrans)

if(CMAKE_SYSTEM_NAME STREQUAL "Generic")
  jaxtrans_add_function(controller models.py:controller OPTIONS --arg f32[10] --arg f32[2])
  add_executable(firmware cortex_m/firmware.cpp)
  target_link_libraries(firmware PRIVATE controller)
  target_link_options(firmware PRIVATE -nostartfiles -T "${PROJECT_SOURCE_DIR}/cortex_m/memory.ld")
  return()
endif()

# With Fortran enabled, a function also gets a library with its module.
if(NOT CMAKE_CROSSCOMPILING)
  enable_language(Fortran)
endif()
jaxtrans_add_function(misfit_and_slope models.py:misfit OPTIONS --value-and-grad --arg f32[2] --arg f32[count,2])

add_executable(fit_in_c fit.c)
target_link_libraries(fit_in_c PRIVATE misfit_and_slope m)
add_test(NAME fit_in_c COMMAND fit_in_c)

if(NOT CMAKE_CROSSCOMPILING)
  add_executable(fit_in_fortran fit.f90)
  target_link_libraries(fit_in_fortran PRIVATE misfit_and_slope_fortran)
  add_test(NAME fit_in_fortran COMMAND fit_in_fortran)
endif()
