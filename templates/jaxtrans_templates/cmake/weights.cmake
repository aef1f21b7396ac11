# Where a program's weights go: into its library if they are to be embedded, and beside its Python or JavaScript module.

set(JAXTRANS_EMBED_WEIGHTS AUTO CACHE STRING "Build NAME_weights(): ON, OFF, or AUTO for a file of up to 16 MiB")

# Sets `result` to the name of the file that holds the arrays of the program `name`. Its own may only name a shared one.
function(_jaxtrans_weights_home name result)
  set(own "${CMAKE_CURRENT_SOURCE_DIR}/${name}.weights")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${own}")
  file(STRINGS "${own}" link LIMIT_INPUT 1024 REGEX "\"weights_file\":")
  if(link MATCHES "\"weights_file\":\"([A-Za-z0-9_.]+)\"")
    set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
  else()
    set(${result} "${name}.weights" PARENT_SCOPE)
  endif()
endfunction()

function(_jaxtrans_embed_weights name)
  _jaxtrans_weights_home(${name} home)
  file(SIZE "${CMAKE_CURRENT_SOURCE_DIR}/${home}" size)
  if(SKBUILD OR NOT JAXTRANS_EMBED_WEIGHTS OR (JAXTRANS_EMBED_WEIGHTS STREQUAL "AUTO" AND size GREATER 16777216))
    return()
  endif()
  target_sources(${name} PRIVATE ${name}_weights.cpp)
  set(weights "${CMAKE_CURRENT_SOURCE_DIR}/${home}")
  # An array takes a second for each megabyte to write and compile, and an assembler no time.
  if(size LESS_EQUAL 2097152 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC OR EMSCRIPTEN
      OR CMAKE_CXX_FLAGS MATCHES "JAXTRANS_STANDARD")
    set(header "${CMAKE_CURRENT_BINARY_DIR}/${name}_weights_array.h")
    set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/weights_array.cmake")
    add_custom_command(OUTPUT "${header}" COMMAND "${CMAKE_COMMAND}" "-Dweights=${weights}" "-Doutput=${header}"
      -P "${script}" DEPENDS "${weights}" "${script}" COMMENT "Writing ${home} as an array" VERBATIM)
    target_sources(${name} PRIVATE "${header}")
    set_property(SOURCE ${name}_weights.cpp PROPERTY INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}")
    set_property(SOURCE ${name}_weights.cpp PROPERTY COMPILE_DEFINITIONS "JAXTRANS_WEIGHTS_HEADER=\"${name}_weights_array.h\"")
  endif()
  set_property(SOURCE ${name}_weights.cpp APPEND PROPERTY COMPILE_DEFINITIONS "JAXTRANS_WEIGHTS_FILE=\"${home}\"")
  set_property(SOURCE ${name}_weights.cpp PROPERTY OBJECT_DEPENDS "${weights}")
  # At link time, the assembler would no longer know where the file is.
  set_property(SOURCE ${name}_weights.cpp PROPERTY COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-fno-lto>")
endfunction()

# Puts the weights of the program `name` beside `target`, in the build folder or in the wheel.
function(_jaxtrans_weights_beside target name)
  _jaxtrans_weights_home(${name} home)
  set(files "${CMAKE_CURRENT_SOURCE_DIR}/${name}.weights" "${CMAKE_CURRENT_SOURCE_DIR}/${home}")
  list(REMOVE_DUPLICATES files)
  if(SKBUILD)
    install(FILES ${files} DESTINATION .)
  else()
    add_custom_target(${target}.weights ALL
      COMMAND "${CMAKE_COMMAND}" -E copy_if_different ${files} "$<TARGET_FILE_DIR:${target}>" VERBATIM)
  endif()
endfunction()
