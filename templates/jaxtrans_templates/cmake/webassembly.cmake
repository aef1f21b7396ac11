# Under `emcmake cmake`, each program becomes an ES module: NAME.mjs, NAME.wasm, NAME.d.ts and the weights.

option(JAXTRANS_WASM_SIMD "Use WebAssembly's 128-bit vectors" ON)

# A module's memory grows as calls need it. Its stack holds a program's arrays and the runtime's.
set(_jaxtrans_wasm_link_flags -sALLOW_MEMORY_GROWTH=1 -sTOTAL_STACK=8MB)

function(_jaxtrans_add_wasm_vectors target scope)
  # An engine that has the first has the others too.
  target_compile_options(${target} ${scope} -msimd128 -mbulk-memory -mnontrapping-fptoint -msign-ext)
  # A math function is one long chain of dependent steps. For WebAssembly, LLVM interleaves iterations only if it is told.
  set(flags "-mllvm -force-target-max-vector-interleave=4 -mllvm -small-loop-cost=1000")
  string(APPEND flags " -mllvm -force-target-num-vector-regs=64")
  set(CMAKE_REQUIRED_QUIET ON)
  check_cxx_compiler_flag("${flags}" JAXTRANS_TAKES_INTERLEAVING)
  if(JAXTRANS_TAKES_INTERLEAVING)
    target_compile_options(${target} ${scope} "SHELL:${flags}")
  endif()
endfunction()

function(_jaxtrans_add_web_module name has_weights)
  set(folder "${CMAKE_CURRENT_SOURCE_DIR}")
  set(parts "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/runtime.mjs" "${folder}/programs/${name}.mjs")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${parts})
  set(module "")
  foreach(part IN LISTS parts)
    file(READ "${part}" text)
    string(APPEND module "${text}")
  endforeach()
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/${name}.mjs" "${module}")
  # TypeScript looks for the second beside an .mjs file.
  configure_file("${folder}/programs/${name}.d.ts" ${name}.d.ts COPYONLY)
  configure_file("${folder}/programs/${name}.d.ts" ${name}.d.mts COPYONLY)

  string(REGEX MATCH "\n  symbol: \"([A-Za-z0-9_]+)\"" line "${text}")
  set(exports entry message workspace_bytes check_sizes check_weights prepared_bytes prepare)
  list(TRANSFORM exports PREPEND "LINKER:--export-if-defined=${CMAKE_MATCH_1}_")
  add_executable(${name}_wasm "$<TARGET_OBJECTS:${name}>")
  set_target_properties(${name}_wasm PROPERTIES OUTPUT_NAME ${name} SUFFIX .wasm LINKER_LANGUAGE CXX
    RUNTIME_OUTPUT_DIRECTORY "$<1:${CMAKE_CURRENT_BINARY_DIR}>")
  target_link_options(${name}_wasm PRIVATE --no-entry -sSTANDALONE_WASM=1 -sEXPORTED_FUNCTIONS=_aligned_alloc,_free
    ${exports} ${_jaxtrans_wasm_link_flags})
  if(has_weights)
    _jaxtrans_weights_beside(${name}_wasm ${name})
    add_dependencies(${name}_wasm ${name}_wasm.weights)
  endif()
endfunction()

# Lets Node.js run an executable that reads files.
function(_jaxtrans_run_under_node target)
  # Optimizing its JavaScript would take longer than all the rest.
  target_link_options(${target} PRIVATE -O1 -sNODERAWFS=1 -sWASM_ASYNC_COMPILATION=0 -sEXIT_RUNTIME=1
    ${_jaxtrans_wasm_link_flags})
  # An older emcmake adds options that a newer Node.js refuses.
  list(FILTER CMAKE_CROSSCOMPILING_EMULATOR EXCLUDE REGEX "^--experimental-wasm")
  set_target_properties(${target} PROPERTIES CROSSCOMPILING_EMULATOR "${CMAKE_CROSSCOMPILING_EMULATOR}")
endfunction()
