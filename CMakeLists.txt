cmake_minimum_required(VERSION 3.21)
project(jaxtrans LANGUAGES CXX)

option(JAXTRANS_BUILD_TESTS "Build the tests of the C++ runtime" ${PROJECT_IS_TOP_LEVEL})

include(templates/jaxtrans_templates/cmake/library.cmake)
include(templates/jaxtrans_templates/cmake/add_function.cmake)

add_library(jaxtrans_runtime INTERFACE)
add_library(jaxtrans::runtime ALIAS jaxtrans_runtime)
target_include_directories(jaxtrans_runtime INTERFACE "${PROJECT_SOURCE_DIR}/templates/jaxtrans_templates/runtime")
_jaxtrans_configure(jaxtrans_runtime INTERFACE)

if(JAXTRANS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/templates)
endif()
