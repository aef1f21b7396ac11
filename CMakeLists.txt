cmake_minimum_required(VERSION 3.21)
project(jaxtrans LANGUAGES CXX)

option(JAXTRANS_OPENMP "Use OpenMP's threads and SIMD hints, if the compiler has them" ON)
option(JAXTRANS_LINK_BLAS "Link BLAS and LAPACK for large products and factorizations" OFF)
option(JAXTRANS_BUILD_TESTS "Build the tests of the C++ runtime" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

add_library(jaxtrans_runtime INTERFACE)
add_library(jaxtrans::runtime ALIAS jaxtrans_runtime)
target_include_directories(jaxtrans_runtime INTERFACE "${PROJECT_SOURCE_DIR}/templates/jaxtrans_templates/runtime")
target_compile_features(jaxtrans_runtime INTERFACE cxx_std_17)
# None of these changes a value. Loops over math functions need them to vectorize well.
target_compile_options(jaxtrans_runtime INTERFACE
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-fno-math-errno;-fno-trapping-math>"
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-thread-jumps>")

if(JAXTRANS_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(jaxtrans_runtime INTERFACE OpenMP::OpenMP_CXX)
  endif()
endif()

if(JAXTRANS_LINK_BLAS)
  find_package(BLAS REQUIRED)
  find_package(LAPACK REQUIRED)
  target_link_libraries(jaxtrans_runtime INTERFACE LAPACK::LAPACK BLAS::BLAS)
  target_compile_definitions(jaxtrans_runtime INTERFACE JAXTRANS_LINK_BLAS)
endif()

if(JAXTRANS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
