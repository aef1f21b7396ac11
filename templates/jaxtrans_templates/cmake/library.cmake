# How generated C++ is built: the options, and the targets of one program.

option(JAXTRANS_OPENMP "Use OpenMP's threads and SIMD hints, if the compiler has them" ON)
option(JAXTRANS_LINK_BLAS "Link BLAS and LAPACK for large products and factorizations" OFF)
option(JAXTRANS_NATIVE "Use every instruction of this processor; the result may not run on others" OFF)
option(JAXTRANS_PYTHON_MODULE "Build a Python module of each program, with pybind11" OFF)
option(JAXTRANS_BUILD_EXAMPLES "Build and test each program's example inside a larger project too" OFF)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(CheckCXXCompilerFlag)

# Adds the first of the flags that the compiler takes.
function(_jaxtrans_add_flag target scope)
  foreach(flag IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER "JAXTRANS_TAKES${flag}" takes)
    check_cxx_compiler_flag("${flag}" ${takes})
    if(${takes})
      target_compile_options(${target} ${scope} "$<$<COMPILE_LANGUAGE:CXX>:${flag}>")
      return()
    endif()
  endforeach()
endfunction()

# Gives a target the flags and the libraries that the options ask for.
function(_jaxtrans_configure target scope)
  target_compile_features(${target} ${scope} cxx_std_17)
  # None of these changes a value. Loops over math functions need them to vectorize well.
  target_compile_options(${target} ${scope}
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-fno-math-errno;-fno-trapping-math>"
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-thread-jumps>")
  if(JAXTRANS_NATIVE)
    _jaxtrans_add_flag(${target} ${scope} -march=native -mcpu=native)
    _jaxtrans_add_flag(${target} ${scope} -mprefer-vector-width=512)
    # These make g++ interleave four iterations, which hides the latency of math functions.
    set(interleave -funroll-loops --param=max-unroll-times=4 --param=max-unrolled-insns=600
      --param=max-average-unrolled-insns=600 -fschedule-insns -fsched-pressure)
    target_compile_options(${target} ${scope} "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:${interleave}>")
  endif()
  if(JAXTRANS_OPENMP AND NOT CMAKE_SYSTEM_NAME STREQUAL "Generic")
    find_package(OpenMP COMPONENTS CXX)
    if(OpenMP_CXX_FOUND)
      target_link_libraries(${target} ${scope} OpenMP::OpenMP_CXX)
    else()
      _jaxtrans_add_flag(${target} ${scope} -fopenmp-simd)
    endif()
  endif()
  if(JAXTRANS_LINK_BLAS)
    find_package(BLAS REQUIRED)
    find_package(LAPACK REQUIRED)
    target_link_libraries(${target} ${scope} LAPACK::LAPACK BLAS::BLAS)
    target_compile_definitions(${target} ${scope} JAXTRANS_LINK_BLAS)
  endif()
endfunction()

# The library `name` from the files in the current folder, and its example and Python module if they are wanted.
function(_jaxtrans_add_program name)
  cmake_parse_arguments(PARSE_ARGV 1 has "WEIGHTS" "RANKS" "")
  set(folder "${CMAKE_CURRENT_SOURCE_DIR}")

  add_library(${name} ${name}.cpp)
  target_include_directories(${name} PUBLIC "$<BUILD_INTERFACE:${folder}>")
  _jaxtrans_configure(${name} PRIVATE)
  # An enclosing project that names no build type would get no optimization at all.
  if(NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
    target_compile_options(${name} PRIVATE "$<$<CONFIG:>:-O3>")
  endif()
  if(NOT CMAKE_SYSTEM_NAME STREQUAL "Generic")
    set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  endif()
  if(has_WEIGHTS)
    target_sources(${name} PRIVATE ${name}_weights.cpp)
    # At link time, the assembler would no longer know where the file is.
    set_source_files_properties(${name}_weights.cpp PROPERTIES
      OBJECT_DEPENDS "${folder}/${name}.weights" COMPILE_OPTIONS -fno-lto)
  endif()
  set(launcher "")
  if(has_RANKS)
    find_package(MPI REQUIRED COMPONENTS CXX)
    set(launcher "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} ${has_RANKS} ${MPIEXEC_PREFLAGS})
    target_link_libraries(${name} PUBLIC MPI::MPI_CXX)
  endif()

  if((PROJECT_IS_TOP_LEVEL OR JAXTRANS_BUILD_EXAMPLES) AND EXISTS "${folder}/${name}_example.cpp")
    add_executable(${name}_example ${name}_example.cpp)
    target_compile_features(${name}_example PRIVATE cxx_std_17)
    target_link_libraries(${name}_example PRIVATE ${name})
    if(has_RANKS)
      add_test(NAME ${name}_example COMMAND ${launcher} "$<TARGET_FILE:${name}_example>" "${folder}/${name}_example.bin")
    else()
      add_test(NAME ${name}_example COMMAND ${name}_example "${folder}/${name}_example.bin")
    endif()
  endif()

  if(JAXTRANS_PYTHON_MODULE AND EXISTS "${folder}/${name}_python.cpp")
    find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
    execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
      OUTPUT_VARIABLE from_pip OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    find_package(pybind11 CONFIG REQUIRED HINTS "${from_pip}")
    pybind11_add_module(${name}_python NO_EXTRAS ${name}_python.cpp)
    target_compile_features(${name}_python PRIVATE cxx_std_17)
    target_link_libraries(${name}_python PRIVATE ${name})
    # Otherwise a function of the same name in the process, such as glibc's `step`, would be called instead.
    target_link_options(${name}_python PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:-Bsymbolic>")
    set_target_properties(${name}_python PROPERTIES OUTPUT_NAME ${name})
  endif()
endfunction()
