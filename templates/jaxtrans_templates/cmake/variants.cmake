# On x86-64, a program is compiled for the baseline, for AVX2 and for AVX-512, and chooses when it is loaded.
#
#   NAME.cpp --compile three times--> objects --rename_variants.cmake--> objects with no code in common, and a file
#   that defines each of NAME.cpp's functions as a jump to the variant that the processor can run (dispatch.h).

option(JAXTRANS_VARIANTS "Carry code for the baseline, AVX2 and AVX-512; if off, compile once, with your flags" ON)

# dispatch.h asks the processor for the same features. It need not ask for PREFETCHW, which is a no-op on Haswell.
set(_jaxtrans_baseline_flags "")
set(_jaxtrans_avx2_flags -mavx2 -mfma -mbmi -mbmi2 -mprfchw -mtune=skylake)
set(_jaxtrans_avx512_flags -mavx2 -mfma -mbmi -mbmi2 -mprfchw -mavx512f -mavx512cd -mavx512vl -mavx512bw -mavx512dq
  -mtune=skylake-avx512)

# Makes `source` part of the library `name`: in variants, unless the processor has been chosen already.
function(_jaxtrans_add_source name source)
  if(JAXTRANS_VARIANTS AND NOT JAXTRANS_NATIVE AND NOT CMAKE_CXX_FLAGS MATCHES "(^| )-march="
      AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8
      AND CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF" AND NOT CMAKE_SYSTEM_NAME STREQUAL "Generic")
    _jaxtrans_add_variants(${name} ${source})
  else()
    target_sources(${name} PRIVATE ${source})
  endif()
endfunction()

function(_jaxtrans_add_variants name source)
  if(NOT CMAKE_NM OR NOT CMAKE_OBJCOPY)
    message(FATAL_ERROR "The variants of ${name} need nm and objcopy. Install binutils, or set JAXTRANS_VARIANTS=OFF")
  endif()
  set(stem "${CMAKE_CURRENT_BINARY_DIR}/variants$<CONFIG>/${name}")
  foreach(variant baseline avx2 avx512)
    set(target ${name}.${variant})
    add_library(${target} OBJECT ${source})
    # Whatever is set on the library, also later and by an enclosing project, holds for each variant.
    foreach(property COMPILE_DEFINITIONS COMPILE_FEATURES COMPILE_OPTIONS INCLUDE_DIRECTORIES)
      set_property(TARGET ${target} PROPERTY ${property} "$<TARGET_PROPERTY:${name},${property}>")
    endforeach()
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON INTERPROCEDURAL_OPTIMIZATION OFF)
    target_compile_options(${target} PRIVATE -fno-lto ${_jaxtrans_${variant}_flags})
    if(NOT variant STREQUAL "baseline")
      _jaxtrans_add_flags(${target} PRIVATE 1 vectors)
    endif()
    list(APPEND compiled ${target} "$<TARGET_OBJECTS:${target}>")
    list(APPEND definitions "-D${variant}=$<TARGET_OBJECTS:${target}>")
    list(APPEND renamed "${stem}.${variant}.o")
  endforeach()

  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/rename_variants.cmake")
  add_custom_command(OUTPUT ${renamed} "${stem}.dispatch.cpp"
    COMMAND "${CMAKE_COMMAND}" ${definitions} "-Dstem=${stem}" "-Dnm=${CMAKE_NM}" "-Dobjcopy=${CMAKE_OBJCOPY}"
      -P "${script}"
    DEPENDS ${compiled} "${script}" COMMENT "Joining the variants of ${name}" VERBATIM)
  target_sources(${name} PRIVATE ${renamed} "${stem}.dispatch.cpp")
  # A link-time optimizer does not see what assembly defines.
  target_compile_options(${name} PRIVATE -fno-lto)
  set_target_properties(${name} PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF JAXTRANS_VARIANT_OBJECTS "${renamed}")
endfunction()
