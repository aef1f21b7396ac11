# Run by variants.cmake, with the object files in `baseline`, `avx2` and `avx512`. It writes STEM.VARIANT.o and
# STEM.dispatch.cpp.
#
# A linker keeps one copy of each inline function and template, and might keep AVX-512's for all. So every function and
# constant gets its variant's name as a suffix, whether it comes from the runtime, from std:: or from an edit. Variables
# keep their names, so that there is one thread pool, however many variants and programs are linked.
cmake_minimum_required(VERSION 3.21)

# Writes STEM.VARIANT.o from `object`, and sets `jumps` to a line for each function that other files can call.
function(rename variant object)
  execute_process(COMMAND "${nm}" --defined-only --format=sysv "${object}" OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE " " "" table "${table}")
  string(REPLACE "\n" ";" rows "${table}")
  set(new_names "")
  set(weakened "")
  set(jumps "")
  foreach(row IN LISTS rows)
    # Name|Value|Class|Type|Size|Line|Section
    if(NOT row MATCHES "^([^|]+)[|][^|]*[|](.)[|].*[|]([^|]*)$")
      continue()
    endif()
    set(symbol "${CMAKE_MATCH_1}")
    set(class "${CMAKE_MATCH_2}")
    set(section "${CMAKE_MATCH_3}")
    if(class STREQUAL "T")
      string(APPEND jumps "JT_DISPATCH(\".globl\", \"${symbol}\");\n")
      string(APPEND new_names "${symbol} ${symbol}.${variant}\n")
    elseif(class STREQUAL "W" AND section MATCHES "^[.]text" AND NOT symbol MATCHES "^_")
      # An inline function with a C name, which is there to be looked up.
      string(APPEND jumps "JT_DISPATCH(\".weak\", \"${symbol}\");\n")
      string(APPEND new_names "${symbol} ${symbol}.${variant}\n")
    elseif(class MATCHES "[BDR]" AND NOT variant STREQUAL "baseline")
      list(APPEND weakened "--weaken-symbol=${symbol}")
    elseif(class MATCHES "[WVu]" AND section MATCHES "^[.](text|l?rodata|data[.]rel[.]ro)")
      string(APPEND new_names "${symbol} ${symbol}.${variant}\n")
    elseif(section STREQUAL ".group")
      # The name by which a linker tells copies of a constructor or a destructor apart.
      string(APPEND new_names "${symbol} ${symbol}.${variant}\n")
    endif()
  endforeach()
  file(WRITE "${stem}.${variant}.names" "${new_names}")
  execute_process(COMMAND "${objcopy}" "--redefine-syms=${stem}.${variant}.names" ${weakened} "${object}"
    "${stem}.${variant}.o" COMMAND_ERROR_IS_FATAL ANY)
  set(jumps "${jumps}" PARENT_SCOPE)
endfunction()

cmake_path(GET stem PARENT_PATH folder)
file(MAKE_DIRECTORY "${folder}")

# Initializers run on every processor, before any choice is made.
file(STRINGS "${baseline}" initializers REGEX "[.](init_array|ctors)")
if(initializers)
  cmake_path(GET stem FILENAME name)
  message(WARNING "${name} has code that runs when it is loaded, such as a global object's constructor, <iostream>'s or a "
    "sanitizer's, so only its baseline is used. For speed, move the object into a function, or set JAXTRANS_NATIVE=ON.")
  foreach(variant avx2 avx512)
    # The build expects these files, so they are left empty.
    execute_process(COMMAND "${objcopy}" --strip-all --only-section=.note.* "${${variant}}" "${stem}.${variant}.o"
      COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
  file(COPY_FILE "${baseline}" "${stem}.baseline.o")
  file(WRITE "${stem}.dispatch.cpp" "// The baseline has the functions themselves.\n")
  return()
endif()

rename(avx2 "${avx2}")
rename(avx512 "${avx512}")
rename(baseline "${baseline}")
file(WRITE "${stem}.dispatch.cpp" "#include \"jaxtrans/dispatch.h\"\n\n${jumps}")
